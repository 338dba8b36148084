"""Adapter and data-parallel training. Imports are relative, so it can load under another name."""
