"""Getting adapters' memory estimates from the workers, which have torch, and keeping them."""

import hashlib
import json
from dataclasses import replace
from datetime import timedelta

from django.utils import timezone

import scheduler
from fleet import lifecycle
from fleet.adapters import sizing
from fleet.cluster import to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.cluster.node_state import NodeView
from fleet.core import sql
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.inventory.models import Node
from fleet.jobs.kind import Sized
from fleet.jobs.models import Job, MemoryEstimate
from fleet.jobs.models.jobs import ACTIVE
from fleet.messaging import publisher
from fleet.planning.resource_requests import Hardware
from fleet.vault import job_secrets
from gpufleet import trainer_versions, wire
from gpufleet.errors import InvalidInput
from gpufleet.states import JobState, NodeState
from gpufleet.trainer_config import Answer, Question

# A model's folder or branch may change, and what failed may have been put right.
ANSWER_LIFE = timedelta(days=7)
ERROR_LIFE = timedelta(minutes=2)
LARGE_MB = 8192
PATIENCE = timedelta(minutes=6)


def size(job: Job, hardware: Hardware) -> Sized:
    """Size an unsaved adapter job. Set its `estimate`, and its `memory` if that has been answered."""
    request, question = sizing.request_and_question(job, hardware)
    job.estimate = _on_record(job, question)
    if job.estimate.answer is None:
        return sizing.by_name(job, request, hardware)
    sized, memory = sizing.by_estimate(job, request, job.estimate, hardware)
    job.memory = memory.model_dump()
    return sized


def save_for(job: Job) -> None:
    """Save a new job's open question, unless another job of its sweep has asked the same meanwhile."""
    if job.estimate and job.estimate.pk is None:
        unanswered = MemoryEstimate.objects.filter(key=job.estimate.key, answer__isnull=True)
        asked = unanswered.first() or job.estimate
        asked.save()
        job.estimate = asked


def _on_record(job: Job, question: Question) -> MemoryEstimate:
    """Return the stored estimate for this question if it is still good, or else a new, unsaved one."""
    # Defaults are left out, so that a field added to the question keeps the answers and peaks on record.
    env, asked = job.parsed.env, question.model_dump(exclude_defaults=True)
    parts = [asked, env, job.parsed.secrets, job.owner_id]
    key = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
    known = MemoryEstimate.objects.filter(key=key).order_by("-pk").first()
    if known and known.answer is None:
        return known
    # An answer from release 0.1.0 has no figures for streaming or sharding, which a large base may need.
    if known and "window_mb" not in known.answer and known.answer.get("weights_mb", 0) > LARGE_MB:
        known = None
    if known and timezone.now() < known.created_at + (ERROR_LIFE if known.answer["error"] else ANSWER_LIFE):
        return known
    return MemoryEstimate(key=key, question=question.model_dump(), env=env, owner=job.owner)


def advance() -> bool:
    """Hand each open question to a node, or give up on it, and size the jobs whose answer came late."""
    unsized = Job.objects.filter(state__in=ACTIVE, estimate__isnull=False, memory={})
    found = list(MemoryEstimate.objects.filter(jobs__in=unsized).distinct().select_related("owner", "node"))
    for estimate in found:
        if estimate.answer is not None:
            _apply(estimate)
        elif estimate.node and estimate.node.online and estimate.asked_at:
            if timezone.now() > estimate.asked_at + PATIENCE:
                take_answers(estimate.node, {estimate.pk: Answer(error=f"{estimate.node} gave no answer.")})
        elif view := _best_node(estimate, fleet := load_fleet()):
            with exclusive():
                _choose_resources_again(estimate, Hardware.of(fleet))
                MemoryEstimate.objects.filter(pk=estimate.pk).update(node=view.node, asked_at=timezone.now())
                invalidation.touch(view.node.pk)
                publisher.ask_for_sync(view.node.pk)
    return bool(found)


def _choose_resources_again(estimate: MemoryEstimate, hardware: Hardware) -> None:
    """Choose resources again for jobs that gave none, and may predate the nodes' first reports."""
    for job in estimate.jobs.filter(state=JobState.QUEUED, spec__resources__isnull=True):
        request = to_scheduler.write_request(size(job, hardware).request)
        assert job.estimate
        job.estimate.save()
        lifecycle.choose_resources_again(job, request)


def _best_node(estimate: MemoryEstimate, fleet: list[NodeView]) -> NodeView | None:
    """Choose a node where the job itself could run, as a model's folder may be on that node alone."""
    job, owner = estimate.jobs.earliest("pk"), estimate.owner
    version = trainer_versions.needed_by(Question.model_validate(estimate.question).as_settings())
    able = [
        view
        for view in fleet
        if view.state == NodeState.ONLINE
        and view.node.facts.get("can_train")
        and trainer_versions.reported_in(view.node.facts) >= version
        and (owner.is_superuser or view.open_to is None or owner.username in view.open_to)
    ]
    return max(
        able,
        key=lambda view: (
            view.node.name == job.request["node"],
            estimate.question["base_model"] in view.node.facts.get("models", ()),
            trainer_versions.reported_in(view.node.facts),
            bool(view.cards),
            (view.cpus or 0) - view.reserved_cpus,
        ),
        default=None,
    )


@invalidation.once_per_revision
def _may_have_estimate_requests(node: Node) -> bool:
    return bool(sql.column(MemoryEstimate, "pk", node=node.pk, answer=None))


def estimate_requests_of(node: Node) -> list[wire.EstimateRequest]:
    if not _may_have_estimate_requests(node):
        return []
    unanswered = node.estimate_requests.filter(answer__isnull=True).select_related("owner").order_by("pk")
    return [
        wire.EstimateRequest(
            id=one.pk, owner=one.owner.username, env=one.env | _secrets_for(one), question=one.question
        )
        for one in unanswered[:50]
    ]


def _secrets_for(estimate: MemoryEstimate) -> dict[str, str]:
    """Return the secrets of the first job that asked, as a gated model's config needs its token too."""
    try:
        return job_secrets.values_for(estimate.owner, estimate.jobs.earliest("pk").parsed)
    except (InvalidInput, Job.DoesNotExist):
        return {}


def take_answers(node: Node, answers: dict[int, Answer]) -> None:
    """Store a node's answers, without any secret in their errors, and size the jobs that await them."""
    if not answers:
        return
    with exclusive():
        for estimate in node.estimate_requests.filter(pk__in=answers, answer__isnull=True):
            estimate.answer = answer = answers[estimate.pk].model_dump()
            for value in _secrets_for(estimate).values() if answer["error"] else ():
                answer["error"] = answer["error"].replace(value.strip(), "***")
            estimate.save(update_fields=["answer"])
            _apply(estimate)


def _apply(estimate: MemoryEstimate) -> None:
    """Size the jobs that await this answer, and in the same transaction fail those that fit no node."""
    with exclusive():
        hardware = Hardware.of(load_fleet())
        for job in estimate.jobs.filter(memory={}):
            _resize(job, estimate, hardware)


def _resize(job: Job, estimate: MemoryEstimate, hardware: Hardware) -> None:
    request = to_scheduler.read_request(job.request)
    is_sized = sizing.is_automatic(job) or sizing.takes_whole_cards(job)
    if is_sized:
        request = replace(request, vram_mb=None, exclusive=False)
    sized, memory = sizing.by_estimate(job, request, estimate, hardware)
    if job.state != JobState.QUEUED and memory.layout:
        memory.layouts, memory.choice = [], "It began before its estimate came, and streams what doesn't fit."
        sized = Sized(sized.request, [f"Whole, it needs {memory.in_words()}.", memory.choice])
    stored = to_scheduler.write_request(sized.request)
    lifecycle.resize(job.pk, stored, memory.model_dump(), " ".join(sized.notes))
    must_fit = is_sized and not job.parsed.wait_for_hardware
    if must_fit and (misfit := scheduler.check_fit(sized.request, hardware.nodes)):
        lifecycle.refuse(job.pk, " ".join([misfit.message, *sized.notes]))
