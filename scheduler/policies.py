"""Placement policies, which score the places where a job fits. Each returns its factors and "score"."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .fragmentation import JobMix
from .gpu_types import CPU_SPEED
from .matching import Matcher
from .node_arrays import CPU, SLOTS, Flags, Floats, Ints

# The balanced score is in cards. A card half as fast costs `_SLOW_WHEN_EMPTY` on an empty fleet, and that
# fades out by `_CROWDED`. A far slower card stays costly at any fill, as that term grows with the cube.
_SLOW_WHEN_EMPTY = 4.0
_CROWDED = 0.75
_FAR_SLOWER = 0.02
_TIGHTNESS = 0.003
# Sparing a download outweighs a card that is a tenth faster, and most differences in fragmentation.
_HAS_MODEL = 0.6


class Options(NamedTuple):
    """Ways to give a job one node's part, one per column."""

    at: Ints
    picked: Flags
    room: Floats
    charge: Floats
    speed: Floats
    """Of the slowest picked card."""


Factors = dict[str, Floats]
Policy = Callable[[Matcher, Options, Callable[[], JobMix], float], Factors]


def balanced(matcher: Matcher, options: Options, mix: Callable[[], JobMix], fill: float) -> Factors:
    """Prefer the fastest card while the fleet has room, and the least fragmentation as it fills."""
    at, after = options.at, options.room - options.charge
    useful = mix().useful_cards(np.concatenate([options.room, after], axis=1), np.concatenate([at, at]))
    lost = useful[: len(at)] - useful[len(at) :]
    slowness = np.log2(options.speed.max() / options.speed)
    speed_weight = _SLOW_WHEN_EMPTY * max(0.0, 1 - fill / _CROWDED) ** 2
    slow = (speed_weight * slowness + _FAR_SLOWER * slowness**3) * matcher.gpus
    left = matcher.fleet.free_parts(after, at).sum(axis=0)
    score = -lost - slow - _TIGHTNESS * left
    factors = {
        "score": score,
        "speed": options.speed,
        "slowness": slow,
        "useful_cards_taken": lost,
        "cards_left": left,
    }
    if matcher.request.files.model:
        has_model = matcher.has_model[at].astype(float)
        factors |= {"score": score + _HAS_MODEL * has_model, "has_base_model": has_model}
    return factors


def speed(matcher: Matcher, options: Options, mix: Callable[[], JobMix], fill: float) -> Factors:
    """Score (free / request) x speed / (1 + jobs there), on the picked cards or else the node's CPUs."""
    fleet, room, picked = matcher.fleet, options.room, options.picked
    if matcher.gpus:
        taken_mb = np.maximum(options.charge[fleet.free], 1)
        whole = taken_mb > fleet.usable[:, options.at]
        headroom = (np.where(whole, 1, room[fleet.free] / taken_mb) * picked).sum(axis=0) / matcher.gpus
        jobs = -(room[fleet.vacancy] * picked).sum(axis=0) / matcher.gpus
    else:
        headroom = np.minimum(room[CPU] / max(matcher.cpu, 1), 1024)
        jobs = fleet.installed[SLOTS, options.at] - room[SLOTS]
    score = headroom * options.speed / (1 + jobs)
    return {"score": score, "speed": options.speed, "free_over_request": headroom, "jobs_there": jobs}


def best_fit(matcher: Matcher, options: Options, mix: Callable[[], JobMix], fill: float) -> Factors:
    """Prefer the node left with the least, cards and CPUs counting alike; on it, the fullest card."""
    fleet, after = matcher.fleet, options.room - options.charge
    cards = fleet.free_parts(after, options.at)
    left, cpus_left = cards.sum(axis=0), np.minimum(after[CPU], 1024_000) / 1000
    most_cpus = min(max(fleet.installed[CPU].max() / 1000, 1), 1024)
    score = -left / fleet.width - cpus_left / most_cpus - 0.001 * (cards * options.picked).sum(axis=0)
    return {"score": score, "cards_left": left, "cpus_left": cpus_left}


def first_fit(matcher: Matcher, options: Options, mix: Callable[[], JobMix], fill: float) -> Factors:
    """Prefer the first node by name; on it, the fullest card."""
    cards = matcher.fleet.free_parts(options.room - options.charge, options.at)
    place = options.at.astype(float)
    return {"score": -place - 0.001 * (cards * options.picked).sum(axis=0), "place_by_name": place + 1}


def picked_speed(matcher: Matcher, at: Ints, picked: Flags) -> Floats:
    if not matcher.gpus:
        return np.full(len(at), CPU_SPEED)
    return np.asarray(np.where(picked, matcher.fleet.speed[:, at], np.inf).min(axis=0))


POLICIES: dict[str, Policy] = {
    "balanced": balanced,
    "speed": speed,
    "best-fit": best_fit,
    "first-fit": first_fit,
}
