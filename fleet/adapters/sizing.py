"""What an adapter job asks the scheduler for: by its memory estimate, or by its model's name until then."""

import math
import re
from dataclasses import replace

import scheduler
from fleet.cluster import to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.jobs.kind import Sized
from fleet.jobs.models import Job, MemoryEstimate
from fleet.planning.resource_requests import Hardware, as_asked
from gpufleet import schemas
from gpufleet.spec import JobSpec
from gpufleet.trainer_config import RUNTIME_MB, Answer, Question
from gpufleet.units import MIB, show_size

# For the allocator's rounding and fragments.
MARGIN = 1.1
CPUS = {"cuda": (2, 1), "cpu": (4, 2, 1)}
_TO_NEED_LESS = "To need less, set quantize: 4bit or gradient_checkpointing: true, or lower max_length."


def is_automatic(job: Job) -> bool:
    resources = job.parsed.resources
    return resources is None or resources.vram == "auto"


def takes_whole_cards(job: Job) -> bool:
    """Tell whether the job asks for a number of cards, and says nothing of their size."""
    resources = job.parsed.resources
    return bool(resources and resources.gpus and resources.vram is None)


def could_have_a_card(spec: JobSpec) -> bool:
    """Tell whether any node that the job may run on has a card, whatever its size."""
    nodes = to_scheduler.nodes_of(load_fleet())
    asked = as_asked(Job(spec=spec.to_json()), nodes).request
    any_card = scheduler.Request(gpus=1, cpus=0, labels=asked.labels, node=asked.node, exclude=asked.exclude)
    return scheduler.check_fit(any_card, nodes) is None


def request_and_question(job: Job, hardware: Hardware) -> tuple[scheduler.Request, Question]:
    """Return the job's resource request without memory, and the question whose answer will supply it."""
    settings, request = job.parsed.adapter, as_asked(job, hardware.nodes).request
    assert settings
    trainers = [
        (view, node)
        for view, node in zip(hardware.fleet, hardware.nodes, strict=True)
        if view.node.credential_digest and request.labels.items() <= node.labels.items()
    ]
    allowed = [
        (view, card) for view, node in trainers if request.node in (None, node.name) for card in view.cards
    ]
    allowed = [
        (view, card) for view, card in allowed if scheduler.type_matches(card.gpu.type, request.gpu_types)
    ]
    # With no card that can train, the job waits for one to be mended, and doesn't crawl on the CPU unasked.
    cards = [card for view, card in allowed if card.gpu.uuid not in view.training.cards]
    cards = cards or [card for _, card in allowed]
    if job.parsed.resources is None:
        nodes = [node for _, node in trainers]
        choices = [replace(request, gpus=int(bool(cards)), cpus=n) for n in CPUS["cuda" if cards else "cpu"]]
        request = next((one for one in choices if not scheduler.check_fit(one, nodes)), choices[-1])
    modern = sorted({card.gpu.type for card in cards if not card.reading or card.reading.has_bf16})
    has_old = any(card.reading and not card.reading.has_bf16 for card in cards)
    if request.gpus and modern and has_old and is_automatic(job) and settings.precision in ("auto", "bf16"):
        # A card without bf16 would train in fp32, and need twice what was estimated.
        request = replace(request, gpu_types=tuple(modern))
    request = replace(request, files=replace(request.files, model=settings.base_model))
    has_bf16 = bool(request.gpus and (modern or not has_old))
    return request, Question.about(settings, "cuda" if request.gpus else "cpu", has_bf16)


def by_name(job: Job, request: scheduler.Request, hardware: Hardware) -> Sized:
    """Size a job that has no estimate: ask for a whole card that holds at least the weights."""
    if not (is_automatic(job) and request.gpus):
        return Sized(request)
    assert job.parsed.adapter
    least_mb = weights_mb_by_name(job.parsed.adapter.base_model)
    if not (least_mb and any(card.total_mb for node in hardware.nodes for card in node.cards)):
        return Sized(request)
    least_mb = least_mb // (4 if job.parsed.adapter.quantize == "4bit" else 1) + RUNTIME_MB["cuda"]
    note = f"Going by its name, the model needs a card of at least {show_size(least_mb)}."
    return Sized(replace(request, vram_mb=least_mb, exclusive=True), [note])


def weights_mb_by_name(base_model: str) -> int | None:
    """Return the size of the weights in 16 bits, if the name gives one such as 135M or 8x7B."""
    name = base_model.rstrip("/").rpartition("/")[2].lower()
    match = re.search(r"(?<![a-z0-9.])(?:([0-9]{1,3})x)?([0-9]{1,4}(?:\.[0-9]+)?)([mb])(?![a-z0-9])", name)
    if not match:
        return None
    return round(int(match[1] or 1) * float(match[2]) * (1e9 if match[3] == "b" else 1e6) * 2 / MIB)


def memory_of(job: Job, estimate: MemoryEstimate) -> schemas.Memory:
    """Return the estimate, corrected by what runs of the same settings were measured to take."""
    assert job.parsed.adapter
    answer, question = Answer.model_validate(estimate.answer), Question.model_validate(estimate.question)
    if answer.error:
        return schemas.Memory(basis=f"Its memory could not be estimated. {answer.error}")
    fixed_mb = answer.weights_mb + answer.adapter_mb + RUNTIME_MB[question.device]
    activations_mb, shape = answer.activations_mb, f"{question.batch_size} x {question.max_length} tokens"
    basis = f"traced for {shape} in {question.true_precision}"
    # Shorter examples need less, so only a run on the same data can lower the estimate.
    peak_mb = estimate.peaks_mb.get(estimate.peak_key(job.parsed.adapter))
    if peak_mb or (peak_mb := max(estimate.peaks_mb.values(), default=0)) > fixed_mb + activations_mb:
        # That run may not have met the longest example, so there is always room for one.
        activations_mb = max(activations_mb / question.batch_size, peak_mb - fixed_mb)
        basis += f", and corrected by a measured peak of {show_size(peak_mb)}"
    return schemas.Memory(
        device=question.device,
        weights_mb=math.ceil(answer.weights_mb),
        adapter_mb=math.ceil(answer.adapter_mb),
        activations_mb=math.ceil(activations_mb),
        runtime_mb=RUNTIME_MB[question.device],
        total_mb=math.ceil((fixed_mb + activations_mb) * MARGIN),
        basis=basis,
    )


def by_estimate(
    job: Job, request: scheduler.Request, estimate: MemoryEstimate, hardware: Hardware
) -> tuple[Sized, schemas.Memory]:
    """Size a job by its answered estimate. Return that estimate's figures too."""
    memory, settings = memory_of(job, estimate), job.parsed.adapter
    assert settings
    if memory.total_mb is None:
        sized = by_name(job, request, hardware)
        return Sized(sized.request, [memory.basis, *sized.notes]), memory
    # Two checkpoints while one replaces the other, and the adapter itself.
    disk_mb = request.files.disk_mb + 3 * memory.adapter_mb
    download_mb = math.ceil(Answer.model_validate(estimate.answer).download_mb)
    is_local = settings.base_model[0] in "/."
    files = scheduler.Files(disk_mb, settings.base_model, 0 if is_local else download_mb)
    request, note = replace(request, files=files), f"It needs {memory.in_words()}."
    if request.gpus and settings.precision == "auto" and estimate.question["precision"] == "fp32":
        note += " These cards have no bf16, so that is in fp32; precision: fp16 needs about half."
    if takes_whole_cards(job):
        # Its examples may be shorter than max_length, so only what it can never do without is a must.
        least_mb = memory.weights_mb + memory.adapter_mb + memory.runtime_mb
        if (most_mb := to_scheduler.largest_mb(request, hardware.nodes)) and most_mb < memory.total_mb:
            note += f" That is more than the {show_size(most_mb)} of its largest card. {_TO_NEED_LESS}"
        return Sized(
            replace(request, vram_mb=least_mb, exclusive=True) if most_mb else request, [note]
        ), memory
    if not is_automatic(job):
        given_mb = request.vram_mb if request.gpus else request.ram_mb
        if given_mb and given_mb * MARGIN < memory.total_mb:
            note += f" That is more than the {show_size(given_mb)} that it asks for."
        return Sized(request, [note]), memory

    wanted_mb, most_mb = memory.total_mb, to_scheduler.largest_mb(request, hardware.nodes)
    one_row_mb = wanted_mb - memory.activations_mb * (1 - 1 / settings.batch_size) * MARGIN
    in_service_mb = to_scheduler.largest_mb(
        request, [node.able_to_run(request) for node in hardware.nodes if not node.unavailable]
    )
    most_mb = in_service_mb if in_service_mb >= one_row_mb else most_mb
    if wanted_mb > most_mb >= one_row_mb and request.gpus:
        wanted_mb = most_mb
        note += " No card in service has that, so each batch goes through in parts, with the same result."
    elif wanted_mb > most_mb:
        note += f" {_TO_NEED_LESS}"
    return Sized(to_scheduler.with_memory(request, wanted_mb), [note]), memory
