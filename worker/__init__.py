"""The program on each host: it reads the hardware, runs launches and reports to the server."""
