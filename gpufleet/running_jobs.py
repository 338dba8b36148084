"""The part of the Python client that reaches into running jobs, and serves adapters."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager
from subprocess import CompletedProcess
from typing import Any
from urllib.parse import quote

from gpufleet import schemas
from gpufleet.session import Session
from gpufleet.tunnel.messages import Ask, Data, as_argv


class RunningJobs(Session):
    def exec(
        self, job_id: int, command: Sequence[str] | str, *, input: bytes = b"", node: str | None = None
    ) -> CompletedProcess[bytes]:
        """Run a command in a running job, and return its exit status and output. A string runs in bash."""
        from gpufleet.tunnel import client as tunnels

        ask = Ask(
            target="exec", node=node, command=as_argv(command if isinstance(command, str) else [*command])
        )
        out, err = outputs = bytearray(), bytearray()

        async def given() -> AsyncIterator[bytes]:
            yield input

        async def keep(data: Data) -> None:
            outputs[data.channel].extend(data.payload)

        with tunnels.in_background(tunnels.execute(self.connection, job_id, ask, given(), keep)) as status:
            return CompletedProcess(command, status.result(), bytes(out), bytes(err))

    def forward(
        self, job_id: int, port: int | None = None, *, local_port: int = 0, node: str | None = None
    ) -> AbstractContextManager[int]:
        """Forward a local port to the job's, by default a service's own. `with` gives its number."""
        from gpufleet.tunnel import client as tunnels

        return tunnels.forwarding(
            self.connection, job_id, Ask(target="port", node=node, port=port), local_port
        )

    def live_files(
        self, job_id: int, *, containing: str = "", node: str | None = None, checkpoint: bool = False
    ) -> list[schemas.LiveFile]:
        """List what would be a running job's artifacts if it ended now."""
        which = {"containing": containing, "node": node, "checkpoint": checkpoint, "limit": 1000}
        return list(self.items(schemas.LiveFile, f"/jobs/{job_id}/live-files", **which))

    def read_live_file(
        self, job_id: int, path: str, offset: int = 0, *, node: str | None = None, checkpoint: bool = False
    ) -> Iterator[bytes]:
        params = {"offset": offset, "node": node, "checkpoint": checkpoint}
        return self.streamed(f"/jobs/{job_id}/live-files/{quote(path)}", params=params)

    def share(self, job_id: int, *, with_project: bool = True) -> schemas.Job:
        """Open a service's address to the members of its project, or close it again."""
        body = {"share": "project" if with_project else "owner"}
        return self.call(schemas.Job, "POST", f"/jobs/{job_id}/share", json=body)

    def serve_adapters(self, adapter_ids: Sequence[int], **options: Any) -> list[schemas.Job]:
        """Serve adapters at /openai/v1. Return the model servers that were started or joined."""
        body = {"adapters": list(adapter_ids), **options}
        return self.call(schemas.Page[schemas.Job], "POST", "/model-servers", json=body).items

    def unserve_adapter(self, adapter_id: int) -> None:
        """Stop serving an adapter. A model server ends with its last one."""
        self.request("POST", f"/adapters/{adapter_id}/unserve")
