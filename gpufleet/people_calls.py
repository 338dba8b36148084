"""The part of the Python client that manages people, projects and secrets."""

from urllib.parse import quote

from gpufleet import schemas
from gpufleet.session import Session


class PeopleCalls(Session):
    def set_secret(self, name: str, value: str, *, project: str | None = None) -> schemas.Secret:
        body = {"value": value, "project": project}
        return self.call(schemas.Secret, "PUT", f"/secrets/{quote(name, safe='')}", json=body)
