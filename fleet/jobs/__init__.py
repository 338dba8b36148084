"""Jobs as they are stored: models, files and metrics, and the interface of their kinds."""
