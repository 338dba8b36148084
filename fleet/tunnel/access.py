"""Who is at the near end of a tunnel, and cutting it once they may no longer have it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from channels.db import database_sync_to_async
from django.contrib.auth import get_user
from django.contrib.sessions.backends.db import SessionStore
from django.db import DatabaseError, InterfaceError

from fleet.accounts import audit, tokens
from fleet.accounts.auth import own_login
from fleet.accounts.models import User
from fleet.core import sql
from fleet.core.body_limits import Scope, header
from fleet.jobs.models import Job, Launch
from fleet.jobs.models.launches import HOLDING, with_jobs
from gpufleet.states import LaunchState
from gpufleet.tunnel.stream import TunnelError, first_of

log = logging.getLogger(__name__)
CHECK_EVERY_S = 2
AUDIT_AGAIN_AFTER_S = 600
Rule = Callable[[Job, User], object]
"""Raises `TunnelError` unless the person may have this kind of tunnel into the job."""


@dataclass(frozen=True)
class Credential:
    token: str = ""
    login: str = ""
    writes: bool = True
    """Whether a token that can only read is refused."""

    @classmethod
    def of(cls, scope: Scope, writes: bool = True) -> "Credential":
        """Take the request's token, or its login cookie unless another origin's page sent the request."""
        scheme, _, token = header(scope, "authorization").partition(" ")
        if scheme.lower() == "bearer" and token.startswith("gft_"):
            return cls(token=token, writes=writes)
        origin, site = header(scope, "origin"), header(scope, "sec-fetch-site")
        is_own = not origin or urlsplit(origin).netloc == header(scope, "host") or site == "same-origin"
        return cls(login=own_login(partial(header, scope))) if is_own else cls()

    def user(self) -> User | None:
        if self.token:
            if (row := tokens.api_token(self.token)) is None:
                return None
            if row.read_only and self.writes:
                raise TunnelError("This token can only read. Use one without that limit.", 403)
            row.user.only_project = row.project
            return row.user
        request: Any = SimpleNamespace(session=SessionStore(self.login))
        user = get_user(request) if self.login else None
        return user if isinstance(user, User) else None


@dataclass(frozen=True)
class Grant:
    credential: Credential
    job_id: int
    rule: Rule

    def check(self) -> tuple[Job, User]:
        """Return the job and the person, or raise `TunnelError`."""
        return self.apply(
            next(iter(sql.select(Job, "owner", "project", pk=self.job_id)), None), self.credential.user()
        )

    def apply(self, job: Job | None, user: User | None) -> tuple[Job, User]:
        if user is None:
            raise TunnelError("Log in, or send a valid token as `Authorization: Bearer TOKEN`.", 401)
        if job is None:
            raise TunnelError(f"There is no job {self.job_id}. `gpufleet jobs` lists them.", 404)
        self.rule(job, user)
        return job, user


def may_enter(job: Job, user: User) -> None:
    if not job.is_owned_by(user):
        raise TunnelError(f"Job {job.pk} belongs to {job.owner}. Only they, or an admin, can enter it.", 403)


def may_read(job: Job, user: User) -> None:
    if not job.is_open_to(user):
        raise TunnelError(f"Job {job.pk} belongs to {job.owner}. Ask to join project {job.project}.", 403)


def running_launch(job: Job, node: str | None = None) -> Launch:
    """Return the job's launch on that node, by default its first, or say why it can't be reached."""
    if not job.handler.runs_code:
        raise TunnelError(f"Job {job.pk} runs nothing. For a terminal on cards, use `gpufleet shell`.", 422)
    if not job.active:
        raise TunnelError(
            f"Job {job.pk} has ended ({job.state}). `gpufleet download {job.pk}` gets its files.", 410
        )
    ids = Launch.objects.filter(attempts__job=job, state__in=HOLDING, abandoned=False).values_list(
        "pk", flat=True
    )
    launches = sorted(with_jobs("node", pk=list(ids)), key=lambda launch: launch.rank)
    named = [one for one in launches if not node or one.node.name.lower() == node.lower()]
    if launches and not named:
        raise TunnelError(
            f"Job {job.pk} runs on {', '.join(one.node.name for one in launches)}; name one.", 404
        )
    if not named or named[0].state != LaunchState.RUNNING:
        raise TunnelError(f"Job {job.pk} is not running now. `gpufleet status {job.pk}` says why.")
    if not (host := named[0].node).facts.get("opens_tunnels"):
        raise TunnelError(
            f"The worker on {host} is too old for this. An admin can upgrade gpufleet there.", 422
        )
    if not host.online:
        raise TunnelError(f"{host} is offline. The job may well be running; try again once it is back.", 503)
    return named[0]


_audited: dict[tuple[int, str], float] = {}


def record(scope: Scope, user: User, text: str, repeats: bool = False) -> None:
    """Add to the audit trail. What `repeats` for each of a page's requests is written once in a while."""
    now_s, key = time.monotonic(), (user.pk, text)
    if repeats:
        if now_s < _audited.get(key, now_s):
            return
        for old in [one for one, until_s in _audited.copy().items() if until_s < now_s]:
            _audited.pop(old, None)
        _audited[key] = now_s + AUDIT_AGAIN_AFTER_S
    audit.record(user, text, address=(scope.get("client") or [""])[0])


_revoked: dict[Grant, set[asyncio.Future[TunnelError]]] = {}


async def while_granted(grant: Grant, work: Awaitable[object]) -> None:
    """Do the work. If the grant stops holding meanwhile, cancel it and raise `TunnelError`."""
    loop = asyncio.get_running_loop()
    revocation: asyncio.Future[TunnelError] = loop.create_future()
    _revoked.setdefault(grant, set()).add(revocation)
    _checker(loop)
    try:
        await first_of(work, asyncio.wait([revocation]))
    finally:
        _revoked[grant].discard(revocation)
        if not _revoked[grant]:
            del _revoked[grant]
    if revocation.done():
        raise TunnelError(f"Your access has ended. {revocation.result()}", revocation.result().status)


@cache
def _checker(loop: asyncio.AbstractEventLoop) -> asyncio.Task[None]:
    return loop.create_task(_keep_checking())


async def _keep_checking() -> None:
    while True:
        await asyncio.sleep(CHECK_EVERY_S)
        try:
            lapsed = await database_sync_to_async(_lapsed)(list(_revoked)) if _revoked else {}
        except Exception as error:
            is_outage = isinstance(error, DatabaseError | InterfaceError)
            log.log(logging.INFO if is_outage else logging.ERROR, "Open tunnels were not checked: %r", error)
            continue
        for grant, refusal in lapsed.items():
            for revocation in (one for one in _revoked.get(grant, ()) if not one.done()):
                revocation.set_result(refusal)


def _lapsed(grants: list[Grant]) -> dict[Grant, TunnelError]:
    jobs = {job.pk: job for job in sql.select(Job, "owner", "project", pk={one.job_id for one in grants})}
    user_of, found = cache(Credential.user), {}
    for grant in grants:
        try:
            grant.apply(jobs.get(grant.job_id), user_of(grant.credential))
        except TunnelError as refusal:
            found[grant] = refusal
    return found
