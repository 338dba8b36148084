"""Turning rows into the objects that the API and the pages show."""
