"""Running one launch: staging its files, supervising it, and sending its results."""
