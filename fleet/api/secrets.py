"""The routes for users' and projects' secrets."""

from typing import Annotated, Any

from django.db.models import Q, QuerySet
from django.http import HttpRequest
from ninja import Path, Query, Router, Schema, Status
from pydantic import Field

from fleet.accounts import audit
from fleet.accounts.auth import member, person
from fleet.accounts.models import User
from fleet.api import replacing
from fleet.api.projects import managed_project
from fleet.core.errors import find
from fleet.core.locking import exclusive
from fleet.core.pagination import Paging, responses
from fleet.vault import cipher
from fleet.vault.models import Secret
from gpufleet import schemas
from gpufleet.errors import InvalidInput
from gpufleet.fields import SecretName, Slug, Strict, Text

router = Router(tags=["secrets"])

# A shorter one would be masked all over ordinary output.
LEAST_CHARS, MOST_BYTES = 4, 64 * 1024


class Whose(Schema):
    project: Slug | None = Field(None, description="By default it is your own.")


class Value(Strict):
    # The length is checked by the route, whose message does not quote the value.
    value: Annotated[Text, Field(repr=False)]
    project: Slug | None = Field(None, description="By default it is your own.")


def secrets_of(user: User) -> QuerySet[Secret]:
    """Return the secrets that the user's jobs could name."""
    usable = Q(project__in=list(user.project_roles)) | Q(project__members_only=False)
    of_projects = Q(project__isnull=False) if user.is_superuser else usable
    return Secret.objects.filter(Q(user=user) | of_projects).select_related("project")


def show_secret(secret: Secret) -> schemas.Secret:
    project = secret.project.name if secret.project else None
    return schemas.Secret(name=secret.name, project=project, updated_at=secret.updated_at)


@router.get("/secrets", response=responses(schemas.Page[schemas.Secret]))
def list_secrets(request: HttpRequest, query: Query[Paging]) -> dict[str, Any]:
    """Their names. No route gives a value back."""
    return query.page(secrets_of(person(request)), show_secret)


@router.put("/secrets/{path:name}", response=responses(schemas.Secret))
def set_secret(
    request: HttpRequest, name: Path[SecretName], body: Value, query: Query[Whose]
) -> schemas.Secret:
    """A job that lists it under `secrets` gets it as a variable."""
    owner = _owner(request, body.project or query.project)
    if len(body.value.strip()) < LEAST_CHARS or len(body.value.encode()) > MOST_BYTES:
        raise InvalidInput(("value", f"must be from {LEAST_CHARS} characters to 64 KiB long"))
    with exclusive():
        exists = Secret.objects.filter(name=name, **owner).exists()
        replacing.check_is_wanted(request, exists, f"a secret {name}")
        secret, _ = Secret.objects.update_or_create({"sealed": cipher.seal(body.value)}, name=name, **owner)
        audit.record(person(request), f"Set the secret {secret}{', in place of its old value' * exists}")
    return show_secret(secret)


@router.delete("/secrets/{path:name}", response=responses(None, 204))
def delete_secret(request: HttpRequest, name: str, query: Query[Whose]) -> Status[None]:
    missing = f"There is no such secret {name!r:.70}. `gpufleet secrets` lists them."
    secret = find(Secret.objects.filter(**_owner(request, query.project)), missing, name=name)
    audit.record(person(request), f"Deleted the secret {secret}")
    secret.delete()
    return Status(204, None)


def _owner(request: HttpRequest, project: str | None) -> dict[str, Any]:
    return {"project": managed_project(request, project)} if project else {"user": member(request)}
