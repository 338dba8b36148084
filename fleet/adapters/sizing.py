"""What an adapter job asks the scheduler for: by its memory estimate, or by its model's name until then."""

import math
from dataclasses import replace

import scheduler
from fleet.adapters import by_name as names
from fleet.adapters.layouts import Layouts, real_largest_mb
from fleet.cluster import limits, to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.jobs.kind import Sized
from fleet.jobs.models import Job, MemoryEstimate
from fleet.planning.resource_requests import Hardware, as_asked
from gpufleet import schemas
from gpufleet.spec import JobSpec
from gpufleet.trainer_config import MARGIN, RUNTIME_MB, Answer, Question
from gpufleet.units import show_size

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
    """Size a job that has no estimate: ask for a whole card that holds at least the weights.

    Until its estimate has come, that is no more than the largest card, if its base could be split.
    """
    if not (is_automatic(job) and request.gpus):
        return Sized(request)
    assert job.parsed.adapter
    least_mb = names.weights_mb(job.parsed.adapter.base_model)
    if not (least_mb and any(card.total_mb for node in hardware.nodes for card in node.cards)):
        return Sized(request)
    least_mb = least_mb // (4 if job.parsed.adapter.quantize == "4bit" else 1) + RUNTIME_MB["cuda"]
    note = f"Going by its name, the model needs a card of at least {show_size(least_mb)}."
    is_open = job.estimate is not None and job.estimate.answer is None and may_be_split(job)
    if is_open and 0 < (most_mb := to_scheduler.largest_mb(request, hardware.nodes)) < least_mb:
        least_mb, note = most_mb, f"{note} None has that, so its estimate will decide how it is split."
    return Sized(replace(request, vram_mb=least_mb, exclusive=True), [note])


def may_be_split(job: Job) -> bool:
    """Tell whether the job's settings allow its base to be streamed or sharded."""
    settings = job.parsed.adapter
    assert settings
    return settings.quantize == "none" and not (settings.offload == "none" and settings.shard is False)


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
    """Size a job by its answered estimate: with its base whole if that fits, and else sharded or streamed."""
    (sized, memory), settings = _with_whole_base(job, request, estimate, hardware), job.parsed.adapter
    assert settings
    answer = Answer.model_validate(estimate.answer)
    if not answer.window_mb:
        return sized, memory
    fits = _fits_whole(job, sized.request, memory, hardware)
    if fits and settings.shard is not True:
        return sized, memory
    question, request = (
        Question.model_validate(estimate.question),
        replace(request, files=sized.request.files),
    )
    ways = _layouts(job, request, question, answer, hardware)
    chosen, memory.choice = ways.choose(options := ways.options(), fits)
    memory.layouts = [one.layout for one in options]
    if chosen is None:
        notes = [f"{one.summary[0].upper()}{one.summary[1:]}: {one.figures}." for one in memory.layouts]
        notes.append("A lower max_length or rank needs less.")
        forced = next(
            (one for one in options if one.layout.kind == "sharded" and settings.shard is True), None
        )
        return Sized(forced.request if forced else sized.request, notes), memory
    chosen.layout.chosen = True
    notes = [
        memory.choice,
        *(f"Or {one.in_words()}." for one in memory.layouts if one.kind == "4bit" and not one.obstacle),
    ]
    return Sized(chosen.request, notes), memory


def compared(job: Job, hardware: Hardware) -> list[schemas.Layout]:
    """List the ways to hold a sized job's base: by its estimate, or by its name until that has come."""
    if job.memory and (known := schemas.Memory(**job.memory).layouts):
        return known
    request, question = request_and_question(job, hardware)
    answered = job.estimate and job.estimate.answer
    answer = Answer.model_validate(answered) if answered else names.rough_answer(question)
    if not (answer and answer.window_mb):
        return []
    ways = _layouts(job, request, question, answer, hardware)
    options = ways.options()
    if chosen := ways.choose(options, bool(answered) or not options[0].layout.obstacle)[0]:
        chosen.layout.chosen, chosen.layout.obstacle = True, ""
    return [one.layout for one in options]


def _layouts(
    job: Job, request: scheduler.Request, question: Question, answer: Answer, hardware: Hardware
) -> Layouts:
    held = limits.load()
    quotas = (held.by_user.get(job.owner.username), held.by_project.get(held.holder_of(job.parsed.project)))
    max_cards = min((quota.gpus for quota in quotas if quota and quota.gpus is not None), default=None)
    return Layouts(job.parsed, request, question, answer, hardware.nodes, max_cards)


def _fits_whole(job: Job, request: scheduler.Request, memory: schemas.Memory, hardware: Hardware) -> bool:
    """Tell whether the whole base can train with this request, or with the most that it could ask for."""
    assert job.parsed.adapter
    least_mb: float = memory.weights_mb + memory.adapter_mb + memory.runtime_mb
    given_mb = None
    if is_automatic(job):
        # On a card, a batch can go through in parts.
        rows = job.parsed.adapter.batch_size if request.gpus else 1
        least_mb += memory.activations_mb / rows
    elif not takes_whole_cards(job):
        given_mb = request.vram_mb if request.gpus else request.ram_mb
    # A job that names its resources needs room only for the weights: its examples may be short, and if they
    # aren't, its trainer streams. Where sizes are unknown, or no node suits it, a split won't help.
    unsized = replace(request, vram_mb=None) if request.gpus else replace(request, ram_mb=0)
    if not (most_mb := given_mb or real_largest_mb(unsized, hardware.nodes)):
        return True
    return most_mb >= least_mb and not (is_automatic(job) and hardware.misfit(request))


def _with_whole_base(
    job: Job, request: scheduler.Request, estimate: MemoryEstimate, hardware: Hardware
) -> tuple[Sized, schemas.Memory]:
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
