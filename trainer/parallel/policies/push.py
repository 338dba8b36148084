"""`push: gradients`: the parameter server holds the parameters, and steps them by plain SGD."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..compression import EXACT
from ..net.frames import Frame
from ..net.group import Group
from ..replica import Replica
from ..sample_tracker import as_ranges
from .base import Batch, Round, share_reports
from .sync import Sync
from .windows import Windowed


def _load_server(group: Group, parameters: Tensor, version: int) -> None:
    """Load rank 0's parameters into this generation's new server, which drops uncommitted updates."""
    payload = EXACT.encode(parameters.clone()) if group.rank == 0 else None
    group.request("load", payload, length=len(parameters), version=version)


def _parameters_in(reply: Frame, replica: Replica) -> Tensor:
    return EXACT.decode(reply.payload, replica.length).to(replica.device)


class SyncPush(Sync):
    def join(self, group: Group) -> None:
        super().join(group)
        _load_server(group, self.replica.vector(), self.progress.version)

    def _send(self, start: int, end: int) -> None:
        """Send no bucket early: the server can clip and step only on a whole gradient."""

    def _update(self) -> None:
        weight, spec = self.gradients.weight, self.spec
        with self.computing.running():
            payload, left_out = self.feedback.encode(self.gradients.in_model_order() / (weight or 1))
        with self.waiting.running():
            how = {"codec": spec.compression, "lr": self.replica.lr, "max_norm": spec.max_grad_norm}
            reply = self.group.request("push all", payload, weight=weight, **how)
        self.replica.assign(_parameters_in(reply, self.replica))
        if weight:
            self.feedback.commit(left_out)


class AsyncPush(Windowed):
    """The server applies each gradient as it comes. A window's updates are committed together at its end."""

    def join(self, group: Group) -> None:
        super().join(group)
        self.replica.assign(self.base)
        self._server_version = self.progress.version
        self._applied: list[int] = []
        _load_server(group, self.base, self._server_version)

    def train_on(self, positions: list[int]) -> Iterator[Batch]:
        # A stale gradient is worked out again. That ends, at the latest when the others finish their window.
        while True:
            with self.computing.running():
                yield self.batch(positions)
                payload, left_out = self.feedback.encode(self._take_gradient())
            with self.waiting.running():
                how = {"codec": self.spec.compression, "lr": self.replica.lr, "version": self._server_version}
                reply = self.group.request("push", payload, **how)
            self._adopt(reply)
            if reply.fields["applied"]:
                break
            self.report.samples -= len(positions)
        self.feedback.commit(left_out)
        self._applied += positions
        self.report.steps += 1

    def round(self) -> Round:
        yield from self.finish(self.plan())
        self.report.ranges, self._applied = as_ranges(self._applied), []
        self.report.waits_s.append(self.waiting.take())
        reports = share_reports(self.group, self.take_report())
        self.settle_buffers(reports)
        self.base = self._adopt(self.group.request("pull"))
        self.commit(reports)
        return reports

    def _take_gradient(self) -> Tensor:
        self.replica.clip()
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.replica.parameters]
        self.replica.drop_gradients()
        return torch.cat([gradient.to_dense().flatten().float() for gradient in gradients])

    def _adopt(self, reply: Frame) -> Tensor:
        parameters = _parameters_in(reply, self.replica)
        self.replica.assign(parameters)
        self._server_version = reply.fields["version"]
        return parameters
