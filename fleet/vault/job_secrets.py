"""Which secrets a job gets."""

from django.db.models import F, Q

from fleet.accounts.models import User
from fleet.vault import cipher
from fleet.vault.models import Secret
from gpufleet.errors import InvalidInput
from gpufleet.spec import JobSpec


def values_for(owner: User, spec: JobSpec) -> dict[str, str]:
    """Decrypt the secrets that a job names: its owner's, or else those of a project they may submit to."""
    if not spec.secrets:
        return {}
    rows = Secret.objects.filter(Q(user=owner) | Q(project__name=spec.project), name__in=spec.secrets)
    sealed = {
        row.name: row.sealed
        for row in rows.select_related("project").order_by(F("user").asc(nulls_first=True))
        if row.project is None or row.project.takes_jobs_of(owner)
    }
    values = {}
    for name in spec.secrets:
        if (value := cipher.unseal(sealed[name]) if name in sealed else None) is None:
            cause = f"neither {owner} nor project {spec.project} has a secret {name}"
            if name in sealed:
                cause = f"{name} was stored under another vault key than the server has now"
            raise InvalidInput(("secrets", f"{cause}; set it with `gpufleet secrets set {name}`"))
        values[name] = value
    return values
