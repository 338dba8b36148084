"""What a model's name says of its size, for a job that has no estimate."""

import re

from gpufleet.trainer_config import Answer, Question
from gpufleet.units import MIB

_VOCABULARY = 128_000


def weights_mb(base_model: str) -> int | None:
    """Return the size of the weights in 16 bits, if the name gives one such as 135M or 8x7B."""
    name = base_model.rstrip("/").rpartition("/")[2].lower()
    match = re.search(r"(?<![a-z0-9.])(?:([0-9]{1,3})x)?([0-9]{1,4}(?:\.[0-9]+)?)([mb])(?![a-z0-9])", name)
    if not match:
        return None
    return round(int(match[1] or 1) * float(match[2]) * (1e9 if match[3] == "b" else 1e6) * 2 / MIB)


def rough_answer(question: Question) -> Answer | None:
    """Return the figures of a dense model of the usual proportions and the name's size, if it gives one."""
    if not (count := (weights_mb(question.base_model) or 0) * MIB / 2) or question.quantize != "none":
        return None
    # A block has about 12 x width² weights, and there is one for each 100 of the width.
    width = (count * 100 / 12) ** (1 / 3)
    depth, mb_each = width / 100, (4 if question.precision == "fp32" else 2) / MIB
    tokens = question.batch_size * question.max_length * (1 + (question.method == "dpo"))
    head_mb = min(_VOCABULARY * width, count / 4) * mb_each
    # A block keeps about 25 values for each token and unit of width; the logits of one chunk come on top.
    row_mb, logits_mb = tokens * width * mb_each, min(tokens, 1024) * _VOCABULARY * 12 / MIB
    return Answer(
        weights_mb=count * mb_each,
        adapter_mb=question.rank * 20 * width * depth * 12 / MIB,
        activations_mb=row_mb * 25 * depth + logits_mb,
        recomputed_mb=row_mb * (25 + depth) + logits_mb,
        window_mb=head_mb + count * mb_each / depth / 4,
        block_mb=max(head_mb, count * mb_each / depth),
        head_mb=head_mb,
        active_weights=count,
    )
