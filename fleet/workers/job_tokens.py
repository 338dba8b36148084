"""The token of a launch that reads from the API. It works while that runs, for its kind's routes."""

import re
from uuid import UUID

from django.core import signing

from fleet.accounts.models import User
from fleet.jobs.models import Launch
from fleet.jobs.models.launches import HOLDING, with_jobs

PREFIX = "gfs_"
_signer = signing.Signer(salt="job token", sep=".")


def variables_for(launch: Launch) -> dict[str, str]:
    is_wanted = launch.job.handler.readable_routes(launch.job)
    return {"GPUFLEET_TOKEN": PREFIX + _signer.sign(launch.pk.hex)} if is_wanted else {}


def owner_for(token: str, route: str) -> User | None:
    """Return the job's owner, as whom the request is made, if the token is good for this route."""
    try:
        launch_id = UUID(_signer.unsign(token.removeprefix(PREFIX)))
    except signing.BadSignature:
        return None
    for launch in with_jobs(pk=launch_id, state=HOLDING, abandoned=False):
        routes = launch.job.handler.readable_routes(launch.job)
        if launch.job.owner.is_active and re.fullmatch(f"GET ({routes})", route, re.DOTALL):
            return launch.job.owner
    return None
