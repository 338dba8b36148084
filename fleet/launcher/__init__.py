"""Starting the server: embedded, as `gpufleet up`, or for production, as `gpufleet server`."""
