"""The socket by which a person opens a terminal, a command, a port or SSH in a running job."""

import asyncio
import contextlib
import shlex

from channels.db import database_sync_to_async
from django.db import InterfaceError, OperationalError
from pydantic import ValidationError

from fleet.core.body_limits import Receive, Scope, Send
from fleet.tunnel import access, meeting
from fleet.tunnel.asgi_link import AsgiLink, refuse
from gpufleet.errors import InvalidInput
from gpufleet.tunnel.messages import MAX_COMMAND_BYTES, Ask, Control, Request
from gpufleet.tunnel.stream import Link, TunnelError, relay

ASK_WITHIN_S = 30
DATABASE_AWAY = "The server's database is away. Try again in a moment."


async def open_session(scope: Scope, receive: Receive, send: Send) -> None:
    grant = access.Grant(access.Credential.of(scope), scope["job_id"], access.may_enter)
    try:
        _, user = await database_sync_to_async(grant.check)()
    except TunnelError as refusal:
        return await refuse(scope, send, refusal.status, str(refusal))
    except (OperationalError, InterfaceError):
        return await refuse(scope, send, 503, DATABASE_AWAY)
    client = await AsgiLink.accept(receive, send)
    with contextlib.suppress(ConnectionError, TimeoutError):
        try:
            with meeting.counted(user.pk):
                await access.while_granted(grant, _join(scope, grant, client))
        except TunnelError as refusal:
            await client.send(Control(error=str(refusal), status=refusal.status).model_dump_json())
    return await client.close()


async def _join(scope: Scope, grant: access.Grant, client: Link) -> None:
    try:
        if len(raw := await asyncio.wait_for(client.receive(), ASK_WITHIN_S)) > 8 * MAX_COMMAND_BYTES:
            raise TunnelError("The request is too large. Send a script through standard input.", 413)
        ask = Ask.model_validate_json(raw)
        node_id, request = await database_sync_to_async(_admit)(scope, grant, ask)
    except ValidationError as error:
        raise TunnelError(str(InvalidInput.from_pydantic(error.errors())), 422) from None
    except (OperationalError, InterfaceError):
        raise TunnelError(DATABASE_AWAY, 503) from None
    worker = await meeting.dial(node_id, request)
    try:
        await relay(client, worker)
    finally:
        await worker.close()


def _admit(scope: Scope, grant: access.Grant, ask: Ask) -> tuple[int, Request]:
    """Find the launch, and note the session in the audit trail."""
    job, user = grant.check()
    launch = access.running_launch(job, ask.node)
    did = {
        "exec": f"Ran `{shlex.join(ask.command):.300}` in" if ask.command else "Ran a shell in",
        "terminal": "Opened the terminal of",
        "port": f"Connected to {f'port {ask.port}' if ask.port else 'the port'} of",
        "ssh": "Connected by SSH to",
    }[ask.target]
    access.record(scope, user, f"{did} job {job.pk}, on {launch.node}", repeats=ask.target == "port")
    # A fine-tune's cards and processes are those of the launch that holds its base model.
    return launch.node_id, Request(launch=launch.base_launch_id or launch.pk, **ask.model_dump())
