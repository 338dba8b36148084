"""Inventory files: reading, importing and exporting."""
