"""Secrets, encrypted at rest, for the jobs that name them."""
