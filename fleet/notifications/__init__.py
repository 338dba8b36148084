"""Telling people that a job has started or ended, through Apprise."""
