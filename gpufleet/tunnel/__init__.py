"""The tunnel that carries terminals, ports and live files between a client, the server and a worker."""
