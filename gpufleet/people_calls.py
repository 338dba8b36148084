"""The part of the Python client that manages people, projects, data sets and secrets."""

from typing import Any
from urllib.parse import quote

from gpufleet import schemas
from gpufleet.schemas.lab import Merge, ProjectPolicy
from gpufleet.session import Session
from gpufleet.units import exact_size
from gpufleet.url_paths import segment

_QUOTA_KEYS = ("gpus", "cpus", "ram", "jobs")


def _path(*parts: str) -> str:
    return "".join(f"/{segment(part)}" for part in parts)


class PeopleCalls(Session):
    def me(self) -> schemas.Identity:
        """Return who you are, with your use of your limits."""
        return self.call(schemas.Identity, "GET", "/me")

    def users(self) -> list[schemas.Person]:
        return list(self.items(schemas.Person, "/users"))

    def add_user(self, username: str, **settings: Any) -> schemas.Invitation:
        """Add a person, with settings as for `set_user`. The answer has their login link."""
        return self.call(schemas.Invitation, "POST", "/users", json={"username": username, **settings})

    def set_user(self, username: str, **changes: Any) -> schemas.Person:
        """Change role, email, active, max_priority, max_gpus or max_jobs. None removes a limit."""
        return self.call(schemas.Person, "PATCH", _path("users", username), json=changes)

    def login_link(self, username: str) -> schemas.Invitation:
        return self.call(schemas.Invitation, "POST", _path("users", username, "login-links"))

    def projects(self) -> list[schemas.Project]:
        return list(self.items(schemas.Project, "/projects"))

    def project(self, name: str) -> schemas.Project:
        return self.call(schemas.Project, "GET", _path("projects", name))

    def set_project(self, name: str, **changes: Any) -> schemas.Project:
        """Make a project, or change gpus, cpus, ram, jobs, own_quota or members_only. None lifts a limit."""
        if quota := {key: changes.pop(key) for key in _QUOTA_KEYS if key in changes}:
            kept = {}
            if old := next((one for one in self.projects() if one.name == name), None):
                ram = old.max_ram_mb and exact_size(old.max_ram_mb)
                kept = {"gpus": old.max_gpus, "cpus": old.max_cpus, "ram": ram, "jobs": old.max_jobs}
            changes["quota"] = kept | quota
        return self.call(schemas.Project, "PUT", _path("projects", name), json=changes)

    def set_member(self, project: str, username: str, role: str = "member") -> schemas.Project:
        path = _path("projects", project, "members", username)
        return self.call(schemas.Project, "PUT", path, json={"role": role})

    def remove_member(self, project: str, username: str) -> schemas.Project:
        return self.call(schemas.Project, "DELETE", _path("projects", project, "members", username))

    def merge_project(self, name: str, into: str, *, dry_run: bool = False, expose: bool = False) -> Merge:
        """Move all that a project has into another. `expose` accepts that someone can then see more."""
        body = {"into": into, "dry_run": dry_run, "expose": expose}
        return self.call(Merge, "POST", _path("projects", name, "merge"), json=body)

    def delete_project(self, name: str, *, dry_run: bool = False, expose: bool = False) -> Merge:
        """Delete a project. Its jobs and usage go to `default`."""
        return self.call(
            Merge, "DELETE", _path("projects", name), params={"dry_run": dry_run, "expose": expose}
        )

    def project_policy(self) -> ProjectPolicy:
        return self.call(ProjectPolicy, "GET", "/project-policy")

    def set_project_policy(self, *, create_by_naming: bool) -> ProjectPolicy:
        return self.call(ProjectPolicy, "PUT", "/project-policy", json={"create_by_naming": create_by_naming})

    def datasets(self) -> list[schemas.Dataset]:
        return list(self.items(schemas.Dataset, "/datasets"))

    def set_dataset(self, name: str, paths: dict[str, str], description: str = "") -> schemas.Dataset:
        """Say where a data set lies, by node; * stands for every other. This replaces all of its paths."""
        body = {"paths": paths, "description": description}
        return self.call(schemas.Dataset, "PUT", _path("datasets", name), json=body)

    def set_secret(self, name: str, value: str, *, project: str | None = None) -> schemas.Secret:
        body = {"value": value, "project": project}
        return self.call(schemas.Secret, "PUT", f"/secrets/{quote(name, safe='')}", json=body)
