"""Readings of cards, memory, processors and disk."""
