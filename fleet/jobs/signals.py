"""What the life cycle tells the apps above it."""

from django.dispatch import Signal

attempt_ended = Signal()
"""Sent once, with `attempt`, in the transaction that ends it."""
