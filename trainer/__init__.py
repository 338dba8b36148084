"""Adapter training. It uses relative imports, so that it can be loaded under another name."""
