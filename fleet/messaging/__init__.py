"""Sending Celery tasks to the workers, through Redis or by long polling."""
