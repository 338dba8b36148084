"""Tests of nodes that an admin asks for, and their results: selftests and link tests."""
