"""Making a project by naming it in a job."""

import difflib

from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.core import notify, sql
from fleet.core.errors import NotAllowed
from fleet.core.locking import exclusive
from fleet.jobs.models import Project, ProjectPolicy
from fleet.jobs.models.projects import DEFAULT


def nearest(name: str) -> str:
    """Return the project whose name is most like this one, whatever the letter case."""
    names = {one.lower(): one for one in sorted({DEFAULT, *sql.column(Project, "name")}, reverse=True)}
    return names[difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)[0]]


def check_may_create(name: str) -> None:
    """Raise `NotAllowed` if an admin has turned off making projects by naming them."""
    if name != DEFAULT and not ProjectPolicy.current().create_by_naming:
        advice = f"the nearest is {nearest(name)}. Name one that `gpufleet projects` lists"
        raise NotAllowed(("project", f"there is no project {name}; {advice}, or ask an admin to make it"))


def notes_on_new(name: str) -> list[str]:
    """Say what naming a project that does not exist will do."""
    if name == DEFAULT:
        return []
    near = f"The nearest existing project is {nearest(name)}."
    return [f"Project {name} is new, and shares the quota of {DEFAULT} until an admin gives it one. {near}"]


def get_or_create(by: User, name: str) -> Project:
    """Return the project as it is now, making it if it is new."""
    with exclusive():
        if project := sql.first(Project, name=name):
            return project
        check_may_create(name)
        if name != DEFAULT:  # Every lab has that one, and nobody has to name it.
            audit.record(by, f"Made project {name} by naming it in a job")
        notify.changed(plan=True)
        return Project.objects.create(name=name)
