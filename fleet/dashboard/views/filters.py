"""Reading a page's filters and forms, and cutting its lists into pages."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest
from pydantic import BaseModel, ValidationError

from fleet import submission
from gpufleet.errors import InvalidInput, UserError
from gpufleet.spec import JobSpec

F = TypeVar("F", bound=BaseModel)


def is_id(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) < 18


def once_key(request: HttpRequest, spec: JobSpec) -> str:
    """Return the idempotency key of a form's job: a double click is one job, and an edited form another."""
    key = request.POST.get("key", "")
    return f"{key[:64]}:{submission.fingerprint(spec)}" if key and key.isprintable() else ""


@contextmanager
def errors_as_messages(request: HttpRequest) -> Iterator[None]:
    """Catch a user's error, and show it on the next page."""
    try:
        yield
    except ValidationError as error:
        messages.error(request, str(InvalidInput.from_pydantic(error.errors())))
    except UserError as error:
        messages.error(request, str(error))


def filters_of(request: HttpRequest, model: type[F], **fixed: Any) -> F:
    """Parse the query string into `model`. If it is invalid, show why, and apply only `fixed`."""
    given = {name: value for name, value in request.GET.items() if value and name in model.model_fields}
    try:
        return model.model_validate(given | fixed)
    except ValidationError as error:
        if "part" not in request.GET:
            messages.error(request, str(InvalidInput.from_pydantic(error.errors())))
        return model.model_validate(fixed)


@dataclass(frozen=True)
class Window:
    """One page of a list. The total is not counted, since that could read every row."""

    rows: list[Any]
    first: int
    previous: str
    next: str

    @classmethod
    def of(cls, request: HttpRequest, name: str, rows: QuerySet[Any, Any] | list[Any], size: int) -> "Window":
        """Return the page whose number is in the query parameter `name`."""
        word = request.GET.get(name, "")
        number = max(1, min(int(word), 10**6)) if is_id(word) else 1
        found = list(rows[(number - 1) * size : number * size + 1])

        def link(to: int) -> str:
            query = request.GET.copy()
            query.pop("part", None)
            query[name] = str(to)
            return f"?{query.urlencode()}"

        previous, following = link(number - 1) if number > 1 else "", link(number + 1) if found[size:] else ""
        return cls(found[:size], (number - 1) * size + 1, previous, following)

    @property
    def last(self) -> int:
        return self.first + len(self.rows) - 1
