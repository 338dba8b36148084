from importlib import import_module

from django.apps import AppConfig


class AccountsConfig(AppConfig):
    name = "fleet.accounts"

    def ready(self) -> None:
        import_module("fleet.accounts.audit")  # It listens for logins.
