"""Live progress: read from the tqdm bars in a log, and turned into time left."""

import math
import re

from ..model import Estimate
from .records import Progress

_FIRST_STEPS = 3
_OVERRUN_S = 60.0
_TAIL_BYTES = 16384
_NUMBER = r"(\d{1,15}(?:\.\d{1,6})?)([kMGT]?)"
_BAR = re.compile(
    rf"(?<![\d.]){_NUMBER}/{_NUMBER} \[([\d:]{{4,12}})<([\d:]{{4,12}}|\?)",
)
_ESCAPES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_SCALE = {"": 1.0, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
# Bars that libraries draw before the real work begins say nothing about the job's length.
_SET_UP = re.compile(
    r"\s*(Download|Fetching|Loading|Map\b|Filter\b|Generating \w+ split|Tokeniz|Resolving|Extracting|Sanity)"
    r"|.*[\d?][kMG]?i?B/s",
)
_EPOCH = re.compile(r"[Ee]poch\W{0,2}(\d{1,6}) ?(?:/|of) ?(\d{1,6})")
# Such a bar covers one epoch or one evaluation, of a run whose length it does not give.
_ONE_OF_MANY = re.compile(r"epoch(\W{0,2}|: )\d+(?![\d%])|validat|\beval|\bval\b", re.IGNORECASE)


def remaining_from_progress(progress: Progress, elapsed_s: float) -> Estimate | None:
    """Estimate the time left; None if there is too little progress, or the implied end is long past."""
    done, total, age_s = progress.done, progress.total, max(progress.age_s, 0)
    if not (0 < done <= total < math.inf):
        return None
    per_s = progress.per_s if progress.per_s and 0 < progress.per_s < math.inf else None
    # The rate since the start includes loading, which swamps the first steps.
    if per_s is None and done < min(_FIRST_STEPS, total / 10):
        return None
    left_s = (total - done) / (per_s or done / max(elapsed_s - age_s, 1e-3))
    if age_s > 2 * left_s + _OVERRUN_S:
        return None
    p50_s = max(left_s - age_s, age_s - left_s, 1)
    basis = (
        f"{progress.source}: {done:,.0f} of {total:,.0f}"
        if total > 1
        else f"{progress.source}: {done / total:.0%}"
    )
    return Estimate(p50_s, p50_s * (1.15 + 1 / math.sqrt(max(done, 1))) + 0.02 * elapsed_s, basis)


def parse_tqdm(log: bytes) -> Progress | None:
    """Return the progress shown in the tail of a log, or None. The caller sets `age_s`.

    Of nested bars the one with the longest total time is taken, as it is the outermost. A bar labelled
    "Epoch 2/10" is stretched over the epochs to come, and one labelled "Epoch 2" is passed over.
    """
    text = _ESCAPES.sub("\n", log[-_TAIL_BYTES:].decode("utf-8", "replace"))
    latest: dict[tuple[str, str], Progress | None] = {}
    for line in re.split(r"[\r\n]+", text):
        if (bar := _BAR.search(line)) and not _SET_UP.match(line):
            label = re.sub(r"[^A-Za-z]|[\d.]e\b", "", line[: bar.start()].partition("%")[0].partition(":")[0])
            latest[label, bar[3] + bar[4]] = _read(bar, line[: bar.start()])
    bars = [bar for bar in latest.values() if bar]
    return max(bars, key=lambda bar: bar.total / (bar.per_s or 1), default=None)


def _read(bar: re.Match[str], label: str) -> Progress | None:
    done, total = float(bar[1]) * _SCALE[bar[2]], float(bar[3]) * _SCALE[bar[4]]
    if not 0 < done <= total or bar[6] == "?":
        return None
    elapsed_s, left_s = _seconds(bar[5]), _seconds(bar[6])
    per_s = (total - done) / left_s if left_s and done < total else done / max(elapsed_s, 1)
    if (epoch := _EPOCH.search(label)) and int(epoch[1]) <= int(epoch[2]):
        done, total = done + total * max(int(epoch[1]) - 1, 0), total * int(epoch[2])
    elif _ONE_OF_MANY.search(label):
        return None
    return Progress(done, total, per_s, source="the progress bar in its log") if done < total else None


def _seconds(clock: str) -> int:
    return sum(int(part or 0) * 60**power for power, part in enumerate(reversed(clock.split(":"))))
