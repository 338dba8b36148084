"""What earlier runs say about the next one: its run time, its memory, and the speed of cards."""
