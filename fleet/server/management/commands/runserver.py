"""`manage.py runserver`, with gpufleet's own server in place of Django's."""

from argparse import ArgumentParser
from typing import Any

from django.conf import settings
from django.core.management.base import BaseCommand, CommandError

from fleet.server import background, http_server, service_ports
from gpufleet.errors import UserError
from gpufleet.files import lock_home


class Command(BaseCommand):
    help = "Serves the dashboard, API and planner. Django's own runserver has no WebSockets and no planner."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("addrport", nargs="?", default="8000", help="PORT or HOST:PORT")
        parser.add_argument("--noreload", action="store_true", help="Always so; accepted for habit's sake.")

    def handle(self, *args: Any, **options: Any) -> None:
        host, _, port = options["addrport"].rpartition(":")
        if not port.isdigit():
            raise CommandError(f"{options['addrport']!r} is not PORT or HOST:PORT.")
        self.check_migrations()
        try:
            lock_home(settings.HOME, "server")
            listener = http_server.listen(host.strip("[]") or "127.0.0.1", int(port))
        except UserError as error:
            raise CommandError(str(error)) from None

        def on_ready() -> None:
            background.start_for_the_fleet()
            self.stdout.write(f"Serving at http://{host or '127.0.0.1'}:{port}")

        settings.PUBLIC_URL = settings.PUBLIC_URL or f"http://{host or '127.0.0.1'}:{port}"
        others = service_ports.open_all(host.strip("[]") or "127.0.0.1", int(port), has_tls=False)
        http_server.serve([listener, *others], on_ready)
