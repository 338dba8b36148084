"""What passes between a visitor's browser and a job, whose pages are other people's code.

A browser sends all of this host's cookies to every port. So a job gets only those that it has set itself,
which are kept under names of their own.
"""

from collections.abc import Iterator

from django.conf import settings

from fleet.accounts.models import User
from fleet.accounts.sso import SECRET_HEADER
from fleet.core.body_limits import Scope, header
from fleet.jobs.models import Launch
from fleet.tunnel.job_http import HOP_BY_HOP, Headers, key_of
from gpufleet.service_spec import KEY_HEADER

# A person's token, and what a proxy in front adds about them.
_NOT_FOR_JOBS = (
    *(
        b"authorization",
        b"proxy-",
        b"cookie",
        b"expect",
        b"if-modified-since",
        b"forwarded",
        b"sec-websocket-",
    ),
    *(b"x-gpufleet-", b"x-forwarded-", b"x-auth-request-", b"x-amzn-oidc-", b"x-goog-", b"cf-access-"),
    SECRET_HEADER.lower().encode(),
)
# These would act on the whole host, or on a proxy in front.
_NOT_FROM_JOBS = (
    b"set-cookie",
    b"strict-transport-",
    b"clear-site-data",
    b"alt-svc",
    b"x-accel-",
    b"x-sendfile",
    b"expires",
    b"last-modified",
)
_ALWAYS = [
    (b"content-security-policy", b"frame-ancestors 'self'"),
    (b"cross-origin-resource-policy", b"same-origin"),
    # The port will be another job's one day, whose pages must not come from this one's cache. So the browser
    # always asks, by an ETag that names the job.
    (b"cache-control", b"private, no-cache"),
]
_OURS = "gpufleet"


def _cookie_prefix(launch: Launch) -> str:
    return f"{_OURS}_job{launch.job.pk}_"


def _etag_mark(launch: Launch) -> bytes:
    return b'"%s-' % launch.pk.hex.encode()


def to_job(scope: Scope, launch: Launch, user: User) -> Headers:
    mark = _etag_mark(launch)
    unwanted = (*_NOT_FOR_JOBS, *[settings.SSO_HEADER.lower().encode()] * bool(settings.SSO_HEADER))
    kept = [
        (name, value.replace(mark, b'"') if name.startswith(b"if-") else value)
        for name, value in scope["headers"]
        if not (name in HOP_BY_HOP or name.startswith(unwanted) or b"_" in name)
        and (name != b"if-none-match" or mark in value or value == b"*")
    ]
    prefix, cookies = _cookie_prefix(launch), (one.strip() for one in header(scope, "cookie").split(";"))
    added = {
        "cookie": "; ".join(one.removeprefix(prefix) for one in cookies if one.startswith(prefix)),
        "x-forwarded-for": (scope.get("client") or [""])[0],
        "x-forwarded-host": header(scope, "host"),
        "x-forwarded-proto": "https" if scope.get("scheme") in ("https", "wss") else "http",
        "x-gpufleet-user": user.username.encode().decode("latin-1"),
        KEY_HEADER: key_of(launch),
        "authorization": f"Bearer {key_of(launch)}" * launch.job.handler.takes_key_as_login,
    }
    return kept + [(name.encode(), value.encode("latin-1")) for name, value in added.items() if value]


def from_job(sent: Headers, launch: Launch) -> Iterator[tuple[bytes, bytes]]:
    for name, value in sent:
        if name.lower() == b"etag":
            yield name, value.replace(b'"', _etag_mark(launch), 1)
        elif not name.lower().startswith(_NOT_FROM_JOBS):
            yield name, value
        elif name.lower() == b"set-cookie" and not launch.job.handler.takes_key_as_login:
            yield from ((name, one.encode("latin-1")) for one in _cookies(value.decode("latin-1"), launch))
    yield from _ALWAYS


def _cookies(cookie: str, launch: Launch) -> Iterator[str]:
    """Yield the cookie under the job's prefix, and under its own name if the job's scripts may read it."""
    pair, *attributes = (part.strip() for part in cookie.split(";"))
    name, equals, value = pair.partition("=")
    if not (name and equals):
        return
    # It lasts as long as the browser runs, or those of ended jobs would pile up. A deletion has no value.
    dropped = ("domain", *(("expires", "max-age") if value.strip('"') else ()))
    rest = "".join(f"; {one}" for one in attributes if not one.lower().startswith(dropped))
    yield f"{_cookie_prefix(launch)}{pair}{rest}; HttpOnly"
    if "httponly" not in rest.lower() and not name.lower().startswith(_OURS):
        yield pair + rest
