"""Fine-tunes: sizing them, checking their data, and the registry of trained adapters."""
