"""The sample store: samples are prepared once on a host, and read back from a memory-mapped file."""
