"""Running several jobs in one process, over one copy of a base model."""
