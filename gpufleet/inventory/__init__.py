"""Reading inventory files: YAML, JSON or CSV."""
