"""The registry of trained adapters."""
