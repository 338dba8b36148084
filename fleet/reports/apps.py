"""Connecting the receiver that adds ended attempts to the daily usage."""

from django.apps import AppConfig


class ReportsConfig(AppConfig):
    name = "fleet.reports"

    def ready(self) -> None:
        from fleet.reports import daily_usage  # noqa: F401
