"""Django's admin pages for jobs and nodes, which act through the life cycle."""

from fleet.dashboard.admin import inventory, jobs

__all__ = ["inventory", "jobs"]
