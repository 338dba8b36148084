"""The data-parallel training loop. A policy runs each round, and the engine does the work between rounds."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Generator, Iterator
from typing import Any

import torch

from gpufleet.ddp_spec import DdpSpec

from ..errors import TrainingError
from . import state
from .auto.pilot import Pilot
from .balancer import AnchorTuning
from .dataloader import BatchLoader
from .evaluation import evaluate
from .hooks import Hooks
from .job import Job, read_loss
from .metrics import Metrics
from .net.collective import CollectiveGroup
from .net.coordinator_client import Finished, PeerFailure, Regroup, Stopped, View
from .net.group import Group
from .net.session import Session
from .net.threads import join_all
from .policies import policy_for
from .policies.base import Batch
from .progress import Progress
from .rank_info import card_name
from .replica import Replica
from .timing import Report


class Interrupted(BaseException):
    """Takes rank 0 out of a batch that it hangs in. Users' code must not catch this and retry."""


class Engine:
    """Take each batch of `batches`, and give its loss to `step`. Waits for peers fall between batches."""

    def __init__(
        self, job: Job, spec: DdpSpec, session: Session, device: torch.device, hooks: Hooks | None = None
    ) -> None:
        self._job, self._spec, self._session, self._device = job, spec, session, device
        self._hooks, info = hooks or Hooks(), session.rank_info
        replica = Replica(job, device, spec.max_grad_norm)
        self._loader = BatchLoader(job, spec, device, info.per_node)
        self.progress = Progress(spec, self._loader.length, info.nodes * info.per_node)
        self._policy = policy_for(spec)(spec, replica, self._loader, self.progress, self._stamp)
        self._pilot = pilot = Pilot(spec, session) if spec.policy == "auto" else None
        self._metrics: Metrics | None = None
        if session.coordinator:
            self._metrics = Metrics(
                spec, self.progress, session.coordinator, lambda: pilot.account if pilot else None
            )
        self._activity = session.client.activity
        self._saved_optimizers: state.SavedOptimizers = {}
        self.evaluation: dict[str, float] = {}
        self._group: Group | None = None
        self._batch: Batch | None = None
        self._abandoned: list[Group] = []
        self._earlier_groups_bytes = 0
        self._terminated = False
        self._checkpointed_s = time.monotonic()

    def batches(self) -> Generator[Any, None, None]:
        """Yield batches, and end with the committed model in place.

        Raise Stopped after a SIGTERM, and Finished on a rank that the job has ended without.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            if self._metrics:
                self._begin_as_lead()
            self._session.client.tell("ready")
            try:
                self._enter(self._session.client.next_view(after=0))
                stack.enter_context(self._stopping_on_sigterm())
                yield from self._train_across_groups()
            except Finished as ending:
                if self._session.client.was_left_out:
                    raise Finished(str(ending) or "The job has ended without this rank.") from None
        if not self._policy.replica.is_finite():
            raise self._diverged()
        if self._metrics:
            self._metrics.summarise()

    def step(self, loss: Any) -> None:
        """Learn from the current batch's mean loss, given alone or in a tuple that `read_loss` takes."""
        batch, self._batch = self._batch, None
        if batch is None:
            raise TrainingError("step was called without a new batch. Call it once for each batch.")
        self._policy.learn(*read_loss(loss, batch.samples))

    def interrupt(self) -> None:
        """Raise Interrupted if this thread is in a batch, where nothing is half done. A signal's handler."""
        if self._activity.in_batch:
            raise Interrupted

    def _begin_as_lead(self) -> None:
        if (saved := state.resume(self._policy, self._hooks)) is not None:
            print(f"Resuming from the checkpoint at step {self.progress.step}.", flush=True)
            self._saved_optimizers = saved
            if self._pilot:
                self.progress.record_times({})
        self._policy.replica.plan_schedule(self.progress.total_steps)
        optimizer = self._policy.replica.optimizer
        plain = type(optimizer) is torch.optim.SGD and len(optimizer.param_groups) == 1
        if self._spec.push and not (
            plain and not any(map(optimizer.defaults.get, ("momentum", "weight_decay")))
        ):
            print("With push: gradients the server steps by plain SGD, taking only the optimizer's lr.")

    def _train_across_groups(self) -> Iterator[Any]:
        """Train in one group after another, for as long as the coordinator makes new ones."""
        try:
            while True:
                try:
                    with contextlib.suppress(Regroup):
                        yield from self._offer(self._train())
                        return
                except Interrupted:
                    self._session.client.tell("interrupted")
                yield from self._offer(self._next_group())
        except PeerFailure:
            # What rank 0 has committed is sound whatever became of its peers, so the restart loses nothing.
            if self._metrics and self.progress.version:
                error = None if self._pilot else self._policy.feedback.error
                others = ((rank, path.read_bytes()) for rank, path in self._saved_optimizers.items())
                state.write_checkpoint(self._policy, error, self._hooks.best, others)
            if self._terminated or self._session.client.stopping:
                raise Stopped from None
            raise

    def _offer(self, batches: Generator[Batch, None, None]) -> Iterator[Any]:
        with contextlib.closing(batches):
            for batch in batches:
                self._batch = batch
                yield batch.data

    def _next_group(self) -> Generator[Batch, None, None]:
        """Wait for a group that has this rank in it. Yield the batches that time it meanwhile, if any."""
        before, client = self._group, self._session.client
        assert before is not None
        self._activity.rest()
        before.abandon()
        self._abandoned = [*(group for group in self._abandoned if group.is_working), before]
        self._earlier_groups_bytes += before.bytes_sent
        self._group = None
        view = client.next_view(after=before.view.generation)
        while self._session.rank_info.rank not in view.members:
            client.was_left_out = True
            if self._pilot:
                yield from self._pilot.sit_out(self._policy, view)
            view = client.next_view(after=view.generation)
        self._enter(view)

    def _enter(self, view: View) -> None:
        """Make the view's group, and the policy that its settings ask for."""
        client, before, progress = self._session.client, self._policy, self.progress
        spec, was = self._spec.model_copy(update=view.settings), before.spec
        is_stale, client.was_left_out = client.was_left_out, False
        if is_stale or policy_for(spec) is not type(before) or spec.compression != was.compression:
            before.close()
            self._policy = policy_for(spec)(spec, before.replica, self._loader, progress, self._stamp)
            self._policy.succeed(before)
        if is_stale:
            progress.version = -1
        if self._policy.has_own_optimizer != before.has_own_optimizer:
            # Sync times a sample, and the others a step.
            scale = spec.batch_size if self._policy.has_own_optimizer else 1 / spec.batch_size
            progress.times_s = {rank: [scale * s for s in times] for rank, times in progress.times_s.items()}
        if (spec.policy, spec.max_anchor) != (was.policy, was.max_anchor):
            progress.tuning = AnchorTuning(spec.anchor)
        self._policy.spec = spec
        backend = CollectiveGroup if spec.backend == "collective" else Group
        self._group = backend(client, view, self._session.rank_info.rank, self._device, spec)

    def _train(self) -> Generator[Batch, None, None]:
        group, progress = self._group, self.progress
        assert group is not None
        card = {"node": self._session.rank_info.name, "card": card_name(self._device)}
        cards = state.agree(self._policy, group, card, self._saved_optimizers)
        self._saved_optimizers = {}
        if self._pilot or group.view.lead_idles:
            progress.record_times({rank: [] for rank in group.view.workers})
        self._policy.join(group)
        if self._metrics:
            members = dict(zip(group.members, cards, strict=True))
            self._metrics.regrouped(group.view.generation, members, group.spec)
        if self._pilot:
            self._pilot.begin(self._policy, group)
        while not progress.finished:
            if progress.tracker.complete:
                self._evaluate()
                progress.next_epoch()
                continue
            if self._pilot:
                yield from self._pilot.time_idle_lead(self._policy)
            began_s = time.monotonic()
            reports = yield from self._policy.round()
            self._at_boundary(reports, group, time.monotonic() - began_s)
        # Past this, every rank holds the final model.
        group.gather(None)
        self._wait_for_job_end(group)

    def _wait_for_job_end(self, group: Group) -> None:
        """Wait for rank 0 to save and end the job. A rank that left sooner would count as lost."""
        self._activity.rest()
        if not self._metrics:
            group.view.over.result()
            raise Regroup

    def _at_boundary(self, reports: list[Report], group: Group, took_s: float) -> None:
        if not all(math.isfinite(report.loss_sum) for report in reports):
            raise self._diverged()
        if self._metrics:
            self._metrics.record(reports)
        stop = any(report.wants_stop for report in reports)
        if stop or reports[0].wants_checkpoint:
            with self._activity.excused():
                self._checkpoint(group, stop)
        if stop:
            self._wait_for_job_end(group)
            print(f"Stopped on request, at step {self.progress.step}.", flush=True)
            raise Stopped
        every = self._spec.eval_every
        if every and self.progress.step // every > self.progress.evaluated_step // every:
            self._evaluate()
        if self.progress.step < self.progress.total_steps:
            if self._pilot:
                self._pilot.at_boundary(self._policy, group, reports, took_s)
            if self._session.coordinator:
                self._session.coordinator.at_boundary()

    def _stamp(self, report: Report) -> None:
        assert self._group is not None
        report.bytes_sent = self._session.bytes_sent + self._earlier_groups_bytes + self._group.bytes_sent
        speed = self._policy.speedometer.take()
        report.speed = speed if self._pilot else []
        report.wants_stop = self._session.client.stopping
        overdue = time.monotonic() >= self._checkpointed_s + self._spec.checkpoint_every
        report.wants_checkpoint = overdue and state.checkpoint_folder() is not None

    def _checkpoint(self, group: Group, stopping: bool) -> None:
        error = self._policy.feedback.error
        if self._pilot:
            # The next attempt may choose another policy, to which this one's error would mean nothing.
            self._policy.flush()
            error = None
        elif error is not None:
            own = error.clone()
            error = group.run(lambda: group.sum_exactly(own))
        if self._metrics:
            others = state.fetch_optimizers(self._policy, group, stopping)
            state.write_checkpoint(self._policy, error, self._hooks.best, others)
        else:
            state.send_optimizer(self._policy, group)
        self._checkpointed_s = time.monotonic()

    def _evaluate(self) -> None:
        if self._job.eval_dataset is None or self.progress.evaluated_step == self.progress.step:
            return
        began_s = time.monotonic()
        self.evaluation = evaluate(self._job, self._policy)
        self.progress.evaluated_step = self.progress.step
        self._policy.replica.after_evaluation(self.evaluation.get("loss"))
        if self._metrics and self._hooks.best:
            with self._activity.excused(), self._policy.committed():
                self._hooks.best.offer(self.progress.step, self.evaluation, self._job.model)
        if self._metrics:
            self._metrics.evaluated(self.evaluation, time.monotonic() - began_s)

    def _diverged(self) -> TrainingError:
        return TrainingError(
            f"Training diverged by step {self.progress.step}: its loss or parameters are not finite. "
            "Lower the learning rate, or set max_grad_norm."
        )

    @contextlib.contextmanager
    def _stopping_on_sigterm(self) -> Iterator[None]:
        """Turn SIGTERM into a stop request, except on a node that an elastic job can spare."""

        def ask_to_stop(*_: object) -> None:
            self._terminated = True
            self._session.client.tell("stop")

        dispensable = self._spec.min_nodes is not None and self._session.rank_info.node > 0
        if dispensable or threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, ask_to_stop)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def _close(self) -> None:
        self._activity.rest()
        if self._session.coordinator:
            self._session.coordinator.give_up_hung_nodes()
        self._policy.close()
        self._loader.close()
        if self._group:
            self._group.abandon()
            self._abandoned.append(self._group)
        # A thread that is still inside torch when the interpreter exits can abort the process.
        join_all(group.thread for group in self._abandoned)
        if self._metrics:
            self._metrics.write_ranks()
