"""Nodes and cards: what was declared, what was found, and their state."""
