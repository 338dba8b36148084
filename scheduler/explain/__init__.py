"""Decisions put into words, from the same arrays that they were made on."""
