from typing import Any

from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.http import HttpRequest


class LoginRequired(LoginRequiredMiddleware):
    """Every page needs a login unless it says otherwise. The API checks its own tokens."""

    def process_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        return None if request.path.startswith("/api/") else super().process_view(request, *args, **kwargs)
