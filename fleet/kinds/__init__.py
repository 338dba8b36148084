"""The kinds of job, one to a module. `fleet.jobs.kind` has the interface."""
