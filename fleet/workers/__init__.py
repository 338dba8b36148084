"""The server's side of the workers' protocol."""
