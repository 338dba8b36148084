from django.apps import AppConfig


class ReportsConfig(AppConfig):
    name = "fleet.reports"

    def ready(self) -> None:
        from fleet.reports import daily_usage  # noqa: F401 (it connects a receiver)
