"""What a model server asks the scheduler for, by the estimate that was made for one of its fine-tunes."""

import math
from dataclasses import replace

from fleet.adapters.models import Adapter
from fleet.cluster import to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.jobs.kind import Sized
from fleet.jobs.models import Job
from gpufleet.trainer_config import MARGIN, RUNTIME_MB, Answer
from gpufleet.units import show_size

# So many adapters can join before the room for requests shrinks.
ROOM_FOR_ADAPTERS = 16


def size(job: Job, asked: Sized) -> Sized:
    wanted, request, resources = job.parsed.model_server, asked.request, job.parsed.resources
    assert wanted
    request = replace(request, files=replace(request.files, model=wanted.base_model))
    if not (resources and resources.vram == "auto"):
        return Sized(request, asked.notes)
    estimates = Adapter.objects.filter(pk__in=wanted.adapters, job__estimate__answer__isnull=False)
    answers = [
        Answer.model_validate(one) for one in estimates.values_list("job__estimate__answer", flat=True)
    ]
    known = max(
        (one for one in answers if one.cache_mb_per_token), key=lambda one: one.adapter_mb, default=None
    )
    if known is None:
        return Sized(request, ["Its memory is not known from its fine-tunes, so it takes a whole card."])
    # In training, two moments of the optimizer come on top of an adapter's weights.
    fixed_mb = known.weights_mb + RUNTIME_MB["cuda"] + ROOM_FOR_ADAPTERS * known.adapter_mb / 3
    # As much again as the cache, for the activations of reading the prompts.
    request_mb = 2 * known.cache_mb_per_token * wanted.max_length
    least_mb, whole_mb = (
        math.ceil(MARGIN * (fixed_mb + count * request_mb)) for count in (1, wanted.max_batch)
    )
    note = (
        f"It needs {show_size(whole_mb)} of VRAM (base model {show_size(round(known.weights_mb))}, "
        f"{wanted.max_batch} requests of {wanted.max_length:,} tokens, adapters, the runtime, and a margin)."
    )
    most_mb = to_scheduler.largest_mb(request, to_scheduler.nodes_of(load_fleet()))
    if least_mb <= most_mb < whole_mb:
        whole_mb, note = most_mb, f"{note} No card has that, so it answers fewer long requests at once."
    elif most_mb < least_mb:
        whole_mb, note = least_mb, f"{note} To need less, lower max_length."
    return Sized(replace(request, vram_mb=whole_mb), [note])
