"""`gpufleet server`: a process for each kind of work, and a parent that restarts them."""

import asyncio
import gc
import importlib
import logging
import os
import tempfile
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import redis
from django.conf import settings
from django.db import connection

from fleet.server import background, forwarding, http_server
from fleet.server.processes import Children
from fleet.server.startup import Options, open_up
from gpufleet.errors import UserError

log = logging.getLogger(__name__)


def serve(options: Options, processes: int) -> None:
    _check_redis()
    opened = open_up(options)
    # Logs are often kept and shipped, so a link goes there only until the admin has found a way in.
    greeting = opened.greeting(with_link=opened.admin.last_login is None)
    # What is loaded now is shared by the children. Connections must not be.
    from fleet import asgi

    importlib.import_module(settings.ROOT_URLCONF)
    database: Any = connection
    database.close()
    database.close_pool()
    gc.freeze()

    def work(niceness: int, start: Callable[[], Awaitable[None] | None]) -> None:
        async def run() -> None:
            await asyncio.gather(background.run_in_every_process(), start() or asyncio.sleep(0))

        for listener in opened.listeners:
            listener.close()
        os.nice(niceness)
        asyncio.run(run())

    roles = [partial(work, 0, background.start_planning), partial(work, 19, background.start_forecasting)]
    with tempfile.TemporaryDirectory(prefix="gpufleet-") as folder:
        for name, app in asgi.FORWARDED.items():
            roles.append(partial(work, 0, partial(forwarding.serve, forwarding.listen(folder, name), app)))
        answer = partial(http_server.serve, opened.listeners, lambda: None, options.tls_cert, options.tls_key)
        print(greeting, flush=True)
        Children([*roles, *[answer] * processes]).keep_running()
    log.info("Stopped. Running jobs go on, and are picked up at the next start.")


def _check_redis() -> None:
    """Refuse a wrong login. A Redis that is away only slows the fleet, so that is only a warning."""
    timeouts: dict[str, Any] = {"socket_timeout": 5, "socket_connect_timeout": 5}
    try:
        with redis.Redis.from_url(settings.REDIS_URL, **timeouts) as ours:
            ours.acl_users() if settings.NODE_REDIS_URL else ours.ping()
    except redis.AuthenticationError:
        raise UserError("Redis refuses the login in GPUFLEET_REDIS_URL. Correct its password.") from None
    except redis.ResponseError as error:
        raise UserError(
            f"Redis does not let the server make a login for each node ({error}). Allow it the ACL "
            "commands, or set GPUFLEET_NODE_REDIS_URL=none so that nodes poll the server."
        ) from None
    except redis.RedisError as error:
        log.warning("Redis does not answer (%s). Until it does, jobs start at their node's next sync.", error)
        return
    if not urlsplit(settings.REDIS_URL).password:
        log.warning("Redis has no password, so whoever reaches it can read every queue. Set its requirepass.")
