"""Feeding the scheduler, and committing and explaining its plans."""
