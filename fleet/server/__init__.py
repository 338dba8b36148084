"""Starting and running the server: its processes, background loops and health checks."""
