"""The server's part of the tunnel: who may use it, and joining a client to the worker that dials back."""
