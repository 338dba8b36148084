"""Picks how to train from what was measured. Pure.

A way's value is the samples a second that it is expected to train on, times what each of them is worth
beside a sample that one rank trains on alone.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from .. import balancer

# Exact sync is used while its value is this share of the best, and nearly that of any rank alone.
EXACT_SHARE, ALONE_SHARE = 0.9, 0.97
# A rank is kept only if it adds this much.
RANK_GAIN = 1.03
# An inexact way's worth is only an estimate, so it must beat the best rank alone by this much.
INEXACT_GAIN = 1.15
# Samples are worth less in a larger batch: the batch's growth to the power of minus this.
BATCH_EXPONENT = 0.2
# They lose more when replicas step apart, and more again with each doubling of the steps between averages.
REPLICA_EXPONENT, WINDOW_EXPONENT = 0.28, 0.05
# Under async, replicas are only blended towards an average that is already old.
ASYNC_WORTH = 0.9
COMPRESSION_WORTH = {"none": 1.0, "bf16": 0.99, "topk": 0.9}
# The first steps, which time the ranks, are exact unless an exchange takes longer than this.
OPENING_EXCHANGE_S = 0.1
_ANCHORS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
# What a boundary costs besides its exchange, and the share of a pass that buckets can overlap.
_BOUNDARY_S, _BACKWARD_SHARE = 0.003, 0.6
# Checkpoints and charts wait for boundaries, so a shorter window wins where it costs less than this.
_WINDOW_SLACK = 0.99
_ALIKE = 1.1
# Rank 0 is sent every average even when benched, so it must be slower than timing noise can explain.
_LEAD_BENCHED_AT = 1.5


@dataclass(frozen=True)
class Speed:
    node: int
    device: str
    sample_s: float
    update_s: float = 0
    encode_s: Mapping[str, float] = field(default_factory=dict)
    """Seconds to compress the whole model, by compression."""

    def step_s(self, samples: float) -> float:
        return samples * self.sample_s + self.update_s


@dataclass(frozen=True)
class Link:
    """A sum of n bytes over the ranks takes `latency_s + n / bytes_per_s`."""

    latency_s: float = 0
    bytes_per_s: float = math.inf


@dataclass(frozen=True)
class Choice:
    policy: str
    backend: str
    compression: str
    workers: tuple[int, ...]
    anchor: int = 1

    @property
    def is_exact(self) -> bool:
        return self.policy == "sync" and self.compression == "none"

    @property
    def members(self) -> list[int]:
        return sorted({0, *self.workers})

    @property
    def way(self) -> "Choice":
        """Return the choice without its anchor."""
        return replace(self, anchor=1)


@dataclass(frozen=True)
class Problem:
    """The job, and the settings that its owner left open."""

    values: int
    batch_size: int
    global_batch: int
    epoch_samples: int
    buckets: int = 1
    topk_ratio: float = 0.1
    backends: Sequence[str] = ("collective", "server")
    compressions: Sequence[str] = ("none", "bf16", "topk")
    anchor: int | None = None
    max_anchor: int = 1000


@dataclass(frozen=True)
class Figures:
    speeds: Mapping[int, Speed]
    """Of rank 0, and of every rank in `able`."""
    able: Sequence[int]
    links: Mapping[tuple[int, ...], Mapping[str, Link]]
    """By the nodes that they were measured among, and then by backend."""
    corrections: Mapping[Choice, float] = field(default_factory=dict)
    """How many times longer than expected a way has taken, where it was tried."""


@dataclass(frozen=True)
class Forecast:
    choice: Choice
    samples_per_s: float
    worth: float

    @property
    def value(self) -> float:
        return self.samples_per_s * self.worth


def choose(problem: Problem, figures: Figures) -> Forecast:
    """Return the way to train: exact sync if it is within a tenth of the best, and no needless rank."""
    return pick(forecasts(problem, figures))


def pick(options: Sequence[Forecast]) -> Forecast:
    alone = max(option.value for option in options if len(option.choice.workers) == 1)
    options = [
        option
        for option in options
        if option.choice.is_exact or len(option.choice.workers) == 1 or option.value >= INEXACT_GAIN * alone
    ]
    best = max(option.value for option in options)
    floor = max(EXACT_SHARE * best, ALONE_SHARE * alone)
    exact = [option for option in options if option.choice.is_exact and option.value >= floor]
    finalists = exact or options
    top = max(option.value for option in finalists)
    close = [option for option in finalists if option.value >= max(floor, top / RANK_GAIN)]
    return min(close, key=lambda option: (len(option.choice.workers), -option.value))


def opening(problem: Problem, figures: Figures) -> Choice:
    """Return how to take the first steps, for which only the link is known."""
    workers = tuple(figures.able)
    choice = Choice("sync", _backend(problem, figures, workers), problem.compressions[0], workers)
    if exchange_s(problem, figures, choice) <= OPENING_EXCHANGE_S:
        return choice
    compression = "bf16" if "bf16" in problem.compressions else choice.compression
    anchor = problem.anchor or min(2, problem.max_anchor)
    return replace(choice, policy="cadence", compression=compression, anchor=anchor)


def forecasts(problem: Problem, figures: Figures) -> list[Forecast]:
    """Return a forecast for each set of ranks, policy and compression, at its best backend and anchor."""
    anchors = [problem.anchor] if problem.anchor else sorted({min(a, problem.max_anchor) for a in _ANCHORS})
    found = []
    for workers in dict.fromkeys(_sets_of_ranks(figures)):
        backend, is_open = _backend(problem, figures, workers), len(problem.compressions) > 1
        for compression in problem.compressions[: 1 if workers == (0,) else None]:
            # Gradients that arrive hundreds of steps late do more harm than a window does.
            if not (is_open and compression == "topk"):
                found.append(forecast(problem, figures, Choice("sync", backend, compression, workers)))
            ways = [Choice("cadence", backend, compression, workers)]
            # What topk holds back can't be handed to another policy while steps are in flight.
            if workers != (0,) and "server" in problem.backends and compression != "topk":
                ways.append(Choice("async", "server", compression, workers))
            for way in ways:
                windows = [forecast(problem, figures, replace(way, anchor=anchor)) for anchor in anchors]
                top = max(one.value for one in windows)
                found.append(next(one for one in windows if one.value >= _WINDOW_SLACK * top))
    return found


def forecast(problem: Problem, figures: Figures, choice: Choice) -> Forecast:
    worth = COMPRESSION_WORTH[choice.compression] * (ASYNC_WORTH if choice.policy == "async" else 1)
    if choice.policy == "sync":
        samples = problem.global_batch
        worth *= (samples / problem.batch_size) ** -BATCH_EXPONENT
    else:
        steps_s = [figures.speeds[rank].step_s(problem.batch_size) for rank in choice.workers]
        ratios = [min(max(steps_s) / step_s, balancer.MAX_SPEED_RATIO) for step_s in steps_s]
        counts = balancer.step_counts(choice.anchor, ratios)
        samples = min(sum(counts) * problem.batch_size, problem.epoch_samples)
        # Ranks weigh by their steps, so a slow one counts as less than a whole replica.
        replicas = sum(counts) ** 2 / sum(count**2 for count in counts)
        worth *= replicas ** -min(1, REPLICA_EXPONENT + WINDOW_EXPONENT * math.log2(max(counts)))
    taken_s = round_s(problem, figures, choice, samples) * figures.corrections.get(choice.way, 1)
    return Forecast(choice, samples / taken_s, worth)


def round_s(problem: Problem, figures: Figures, choice: Choice, samples: int, computed_s: float = 0) -> float:
    """Return the seconds that `samples` should take: as one window, or as steps under sync.

    `computed_s` is the longest that a rank was seen to compute. It is more than expected while the balancer
    catches up with a speed.
    """
    speeds = [figures.speeds[rank] for rank in choice.workers]
    members = [figures.speeds[rank] for rank in choice.members]
    sending_s = exchange_s(problem, figures, choice)
    # Every member applies the result, also a rank 0 that is given no work.
    applying_s = max(speed.update_s for speed in members)
    encoding_s = max(speed.encode_s.get(choice.compression, 0) for speed in members)
    if choice.policy == "sync":
        computing_s = max(applying_s, _split_s(problem, speeds), computed_s * problem.global_batch / samples)
        hidden_s = min(sending_s, _BACKWARD_SHARE * (computing_s - applying_s)) * (1 - 1 / problem.buckets)
        return (computing_s + encoding_s + sending_s - hidden_s) * samples / problem.global_batch
    steps_s = [speed.step_s(problem.batch_size) for speed in speeds]
    steps_per_s = sum(min(1 / step_s, balancer.MAX_SPEED_RATIO / max(steps_s)) for step_s in steps_s)
    computing_s = max(computed_s, samples / problem.batch_size / steps_per_s)
    hidden_s = min(sending_s, computing_s) if choice.policy == "async" else 0
    return computing_s + encoding_s + sending_s - hidden_s + applying_s + _BOUNDARY_S


def exchange_s(problem: Problem, figures: Figures, choice: Choice) -> float:
    """Return the seconds that one sum of the whole model takes."""
    size = len(choice.members)
    link = _links(problem, figures, choice.members).get(choice.backend) or _slowest(figures)
    # Each rank gets every other's largest values, with their indices.
    bytes_per_value = {"none": 4, "bf16": 2, "topk": 4 * problem.topk_ratio * size}[choice.compression]
    trips = 1 if choice.compression == "none" else 2 + (choice.policy == "sync")
    return trips * link.latency_s + bytes_per_value * problem.values / link.bytes_per_s


def _split_s(problem: Problem, speeds: Sequence[Speed]) -> float:
    """Return the seconds of a global batch that is split as the balancer will split it."""
    ideal_s = (problem.global_batch + sum(speed.update_s / speed.sample_s for speed in speeds)) / sum(
        1 / speed.sample_s for speed in speeds
    )
    weights = [max(1e-9, (ideal_s - speed.update_s) / speed.sample_s) for speed in speeds]
    shares = balancer.apportion(problem.global_batch, weights, min(2, problem.batch_size))
    return max(speed.step_s(share) for speed, share in zip(speeds, shares, strict=True))


def _sets_of_ranks(figures: Figures) -> Iterator[tuple[int, ...]]:
    """Yield the sets worth trying: the fastest few of all, and of rank 0's node, which need no network."""
    speeds = figures.speeds
    everyone = sorted(
        figures.able, key=lambda rank: speeds[rank].sample_s / (_LEAD_BENCHED_AT if rank == 0 else 1)
    )
    for ranks in (everyone, [rank for rank in everyone if speeds[rank].node == speeds[0].node]):
        steps = [
            count
            for count, (faster, slower) in enumerate(pairwise(ranks), 1)
            if speeds[slower].sample_s > _ALIKE * speeds[faster].sample_s
        ]
        yield from (tuple(sorted(ranks[:count])) for count in (1, *steps, len(ranks)) if ranks)
    if 0 in figures.able:
        yield (0,)


def _backend(problem: Problem, figures: Figures, workers: Sequence[int]) -> str:
    """Return the backend that sums quickest. Only the server joins cards with CPUs."""
    members = sorted({0, *workers})
    links = _links(problem, figures, members)
    is_mixed = len({figures.speeds[rank].device for rank in members}) > 1
    usable = [one for one in problem.backends if one in links and not (is_mixed and one == "collective")]
    seconds = {one: links[one].latency_s + 4 * problem.values / links[one].bytes_per_s for one in usable}
    # The server's work falls on rank 0, which a probe of an idle group doesn't show.
    return min(usable, key=lambda one: seconds[one] * (1 + (one == "server")), default=problem.backends[-1])


def _links(problem: Problem, figures: Figures, members: Sequence[int]) -> Mapping[str, Link]:
    """Return what is known of the link among these ranks. Within one node it is free until measured."""
    nodes = tuple(sorted({figures.speeds[rank].node for rank in members}))
    if len(members) > 1 and nodes in figures.links:
        return figures.links[nodes]
    if len(nodes) == 1:
        return dict.fromkeys(problem.backends, Link())
    return max(figures.links.items(), key=lambda item: len(item[0]), default=((), {}))[1]


def _slowest(figures: Figures) -> Link:
    known = [link for links in figures.links.values() for link in links.values()]
    return min(known, key=lambda link: link.bytes_per_s, default=Link())
