"""Jobs and their life cycle."""
