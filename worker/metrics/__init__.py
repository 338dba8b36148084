"""Finding the metrics of a job that reports none itself."""
