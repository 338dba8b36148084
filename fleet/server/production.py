"""`gpufleet server`: processes that answer requests, plan and forecast, and a parent that restarts them."""

import asyncio
import gc
import importlib
import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import redis
from django.conf import settings
from django.db import connection

from fleet.cluster import intervals
from fleet.core import notify
from fleet.server import background, http_server
from fleet.server.processes import Children
from fleet.server.startup import Options, open_up
from gpufleet.errors import UserError

log = logging.getLogger(__name__)


def serve(options: Options, processes: int) -> None:
    _check_redis()
    opened = open_up(options)
    settings.HAS_PLANNER_PROCESS = True
    for_reader = http_server.listen("127.0.0.1", 0)
    # Logs are often kept and shipped, so a link goes there only until the admin has found a way in.
    greeting = opened.greeting(with_link=opened.admin.last_login is None)
    # What is loaded now is shared by the children. Connections must not be.
    for module in ("fleet.asgi", settings.ROOT_URLCONF):
        importlib.import_module(module)
    database: Any = connection
    database.close()
    database.close_pool()
    gc.freeze()

    def read_the_fleet() -> None:
        opened.listener.close()
        os.nice(5)
        http_server.serve(for_reader, lambda: None)

    def answer_requests() -> None:
        settings.READER_PORT = for_reader.getsockname()[1]
        http_server.serve(opened.listener, lambda: None, options.tls_cert, options.tls_key)

    def do_duty(start: Callable[[], None], niceness: int) -> None:
        opened.listener.close()
        os.nice(niceness)
        background.tune_interpreter()
        start()
        asyncio.run(notify.broadcast(intervals.last_page_pause_s))

    print(greeting, flush=True)
    duties = (
        partial(do_duty, background.start_planning, 0),
        partial(do_duty, background.start_forecasting, 19),
    )
    Children([*duties, read_the_fleet, *[answer_requests] * processes]).keep_running()
    log.info("Stopped. Running jobs go on, and are picked up at the next start.")


def _check_redis() -> None:
    """A Redis that is away only slows the fleet, so the server starts all the same."""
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
