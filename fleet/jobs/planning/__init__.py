"""The bridge between the database and the pure scheduler."""
