"""A job's files on the server: uploads, logs and artifacts."""
