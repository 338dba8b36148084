"""Installing the worker on a host that has only Python.

This package runs straight from the server's wheel, so it needs the standard library alone, and Python 3.10.
"""
