"""Estimates from earlier runs: run time, memory, and the speed of cards."""
