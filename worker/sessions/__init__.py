"""The worker's end of the tunnel: commands, terminals, ports and files of running jobs."""
