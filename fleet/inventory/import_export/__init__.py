"""Importing and exporting the inventory as YAML, JSON or CSV."""
