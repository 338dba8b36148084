"""The signals by which `fleet.lifecycle` tells the apps above it of changes."""

from django.dispatch import Signal

attempt_ended = Signal()
"""Sent once, with `attempt`, in the transaction that ends it."""
