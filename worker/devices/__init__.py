"""Reading a host's GPUs, and handing them to jobs."""
