"""Reading a job's metrics and progress from what it writes."""
