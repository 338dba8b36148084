"""The software that a job runs in: an environment on the host, one built for it, or a container."""
