"""The nodes together with what runs on them."""
