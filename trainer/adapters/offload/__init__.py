"""Training over a base that doesn't fit its device: its frozen weights are streamed or sharded."""
