"""The server's log as one JSON object a line, and the line for each request."""

import json
import logging
import time
from datetime import UTC, datetime

from django.http import HttpRequest, HttpResponse

from fleet.core.middleware import View

log = logging.getLogger("fleet.requests")
_USUAL = {*vars(logging.makeLogRecord({})), "message", "request", "color_message"}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _USUAL},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def log_requests(view: View) -> View:
    """Log each request but a page's own refreshes. Log its route, as a login link's path is a secret."""

    def middleware(request: HttpRequest) -> HttpResponse:
        began_s = time.perf_counter()
        response = view(request)
        if log.isEnabledFor(logging.INFO) and request.resolver_match and "part" not in request.GET:
            # Only if the request has needed it: the database may be away.
            is_known = hasattr(request, "session") and request.session.accessed and response.status_code < 500
            user = getattr(request, "auth", None) or (request.user if is_known else None)
            fields = {
                "method": request.method,
                "route": f"/{request.resolver_match.route}",
                "status": response.status_code,
                "ms": round(1000 * (time.perf_counter() - began_s), 1),
                "user": getattr(user, "username", ""),
                "address": request.META.get("REMOTE_ADDR", ""),
            }
            log.info("%(method)s %(route)s %(status)s", fields, extra=fields)
        return response

    return middleware
