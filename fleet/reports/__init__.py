"""Who used the fleet, how well, and how long they waited."""
