"""`policy: auto`: `survey` measures the link, `chooser` picks a way to train, and `tuner` says when to."""
