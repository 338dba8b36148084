"""Adapter and data-parallel training. Its imports are relative, so that it can load under another name."""
