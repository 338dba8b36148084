"""The Celery app. A task only names a launch or a ticket; what to do with it comes from the server."""

import logging
import signal
import socket
import threading
import warnings
from typing import Any
from uuid import UUID

from celery import Celery, signals
from celery.exceptions import CPendingDeprecationWarning, SecurityWarning

from gpufleet import wire
from worker import longpoll
from worker.agent import Agent
from worker.sessions.dialler import Dialler

log = logging.getLogger(__name__)


def run_celery(agent: Agent, first_reply: wire.SyncReply) -> None:
    """Consume this node's queue until SIGTERM or Ctrl-C."""
    app = Celery("gpufleet", fixups=[])
    app.conf.update(
        broker_url=first_reply.broker_url or "gpufleet://server",
        broker_transport=None if first_reply.broker_url else f"{longpoll.__name__}:Transport",
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        accept_content=["json"],
        task_default_queue=first_reply.queue,
        # The node's Redis login may only take from this one list. The sync makes up for a lost message.
        task_queues={first_reply.queue: {"no_declare": True}},
        broker_transport_options={
            "ack_emulation": False,
            "priority_steps": [0],
            "socket_connect_timeout": 5,
            "socket_keepalive": True,
            "socket_keepalive_options": {
                socket.TCP_KEEPIDLE: 10,
                socket.TCP_KEEPINTVL: 5,
                socket.TCP_KEEPCNT: 3,
            },
        },
        task_ignore_result=True,
        worker_enable_remote_control=False,
        # Tasks return at once, so holding messages back would only delay them.
        worker_prefetch_multiplier=0,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )

    def launch(launch_id: str) -> None:
        agent.launch(UUID(launch_id))

    def sync(_: str) -> None:
        agent.context.wake.set()

    dialler = Dialler(agent.context.server, agent.find)

    def dial(ticket: str) -> None:
        dialler.dial(ticket)

    def keep_our_logging(**_: Any) -> None:
        """Do nothing. Celery leaves logging alone when this signal has a receiver."""

    app.task(name=wire.LAUNCH_TASK)(launch)
    app.task(name=wire.STOP_TASK)(sync)
    app.task(name=wire.SYNC_TASK)(sync)
    app.task(name=wire.DIAL_TASK)(dial)
    signals.setup_logging.connect(keep_our_logging, weak=False)
    # Celery warns about root because of pickled messages, which this app refuses. --run-as needs root.
    warnings.filterwarnings("ignore", category=SecurityWarning)
    warnings.filterwarnings("ignore", category=CPendingDeprecationWarning)
    if not first_reply.broker_url:
        longpoll.listen(agent.context.server, on_reconnect=agent.context.wake.set)
    stopping = threading.Event()
    signals.worker_shutting_down.connect(lambda **_: stopping.set(), weak=False)
    app.Worker(
        hostname=f"gpufleet@{agent.context.settings.name}",
        pool="solo",
        quiet=True,
        redirect_stdouts=False,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()
    if not stopping.is_set():
        # Celery gives up when it runs short of descriptors, for one. The jobs and their leases must not.
        log.warning("The message queue has failed. Until a restart, jobs start at the next sync.")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopping.set())
        stopping.wait()
