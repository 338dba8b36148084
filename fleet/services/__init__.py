"""Jobs that listen on a port: the address that each is given, and the gateway that leads there."""
