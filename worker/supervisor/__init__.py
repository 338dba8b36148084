"""One detached process per launch, which outlives the worker. Standard library only."""
