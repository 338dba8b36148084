"""The simulator: the planner's own code, run on CSV traces. Start it with `python -m scheduler.sim`."""
