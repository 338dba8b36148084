"""The Django control plane."""
