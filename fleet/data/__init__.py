"""Looking after what the server stores: backups, restores and retention."""
