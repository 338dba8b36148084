class TrainingError(Exception):
    """Names a cause and a remedy. It is the last line of the log, and so the job's stated cause."""
