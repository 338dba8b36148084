"""Sending Celery tasks to a node's own queue. A message that is lost costs one sync interval."""

import logging
import queue
import threading
import time
from functools import cache

from celery import Celery
from django.conf import settings
from django.db import transaction

from fleet.jobs.models import Launch
from fleet.messaging import longpoll
from gpufleet import wire

log = logging.getLogger(__name__)
STALE_AFTER_S = 10
_Outbox = queue.SimpleQueue[tuple[str, str, str, float]]


def send(task: str, launch: Launch) -> None:
    """Send a task after the commit, from another thread, so that a broker that is down stalls nobody."""
    _after_commit(task, str(launch.pk), launch.node_id)


def ask_for_sync(node_id: int) -> None:
    _after_commit(wire.SYNC_TASK, "", node_id)


def ask_to_dial(node_id: int, ticket: str) -> None:
    _outbox().put((wire.DIAL_TASK, ticket, wire.queue_name(node_id), time.monotonic()))


def _after_commit(task: str, argument: str, node_id: int) -> None:
    message = (task, argument, wire.queue_name(node_id), time.monotonic())
    transaction.on_commit(lambda: _outbox().put(message))


@cache
def _outbox() -> _Outbox:
    outbox: _Outbox = queue.SimpleQueue()
    threading.Thread(target=_publish, args=[outbox], name="publisher", daemon=True).start()
    return outbox


def _publish(outbox: _Outbox) -> None:
    app = Celery("gpufleet", fixups=[], set_as_current=False)
    timeouts = {"socket_timeout": 5, "socket_connect_timeout": 5}
    app.conf.update(
        broker_url=settings.REDIS_URL or "gpufleet://server",
        broker_transport=None if settings.REDIS_URL else f"{longpoll.__name__}:Transport",
        broker_transport_options={**timeouts, "max_retries": 1, "priority_steps": [0]},
    )
    failing = False
    while True:
        task, launch_id, queue_name, queued_s = outbox.get()
        if time.monotonic() > queued_s + STALE_AFTER_S:
            continue
        try:
            app.send_task(task, [launch_id], queue=queue_name, ignore_result=True, declare=[])
            failing = False
        except Exception as error:
            if not failing:
                log.warning("The broker takes no messages (%s). Syncs make up for them.", error)
            failing = True
