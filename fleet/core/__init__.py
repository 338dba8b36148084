"""Plumbing that knows nothing of jobs or nodes: SQL, locks, errors, stored files and paging."""
