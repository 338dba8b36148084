from django.http import HttpRequest
from django.utils import timezone
from ninja import Router, Status

import gpufleet
from fleet.accounts import tokens
from fleet.accounts.auth import person
from fleet.web.paging import responses
from gpufleet import schemas

router = Router(tags=["account"])


@router.get("/me", response=responses(schemas.Identity))
def get_me(request: HttpRequest) -> schemas.Identity:
    user = person(request)
    return schemas.Identity(
        username=user.username,
        admin=user.is_superuser,
        version=gpufleet.__version__,
        server_time=timezone.now(),
    )


@router.post("/login-links", response=responses(schemas.LoginLink, 201))
def create_login_link(request: HttpRequest) -> Status[schemas.LoginLink]:
    """A link that logs a browser in as you, once."""
    return Status(
        201, schemas.LoginLink(url=request.build_absolute_uri(tokens.issue_login_link(person(request))))
    )
