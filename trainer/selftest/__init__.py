"""`gpufleet selftest`: proves training on this host's cards, or on its CPU, with no server or network."""
