"""The web pages, and Django's admin pages."""
