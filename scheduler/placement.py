"""Choosing the nodes and cards for one request in a given room."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from .fragmentation import JobMix
from .matching import Fit, Matcher
from .model import Allocation, Request
from .node_arrays import Flags, Floats, Ints, NodeArrays
from .policies import POLICIES, Factors, Options, picked_speed

# Up to this many nodes, every one is scored, so that a small fleet's explanation lists them all.
_FEW_NODES = 16


class Choice(NamedTuple):
    """The winning options, with the rest kept for the explanation."""

    matcher: Matcher
    fit: Fit
    options: Options
    factors: Factors
    won: Ints

    @property
    def columns(self) -> Ints:
        return self.options.at[self.won]

    @property
    def charges(self) -> Floats:
        return self.options.charge[:, self.won]

    def allocations(self) -> tuple[Allocation, ...]:
        at, charge = self.options.at, self.options.charge
        return tuple(
            self.matcher.allocation(int(at[option]), charge[:, option]) for option in self.won.tolist()
        )


class Placer:
    """Places requests by the policy. `requests` gives the job mix, and is called only if needed."""

    def __init__(self, fleet: NodeArrays, requests: Callable[[], Iterable[Request]]) -> None:
        if fleet.settings.policy not in POLICIES:
            raise ValueError(f"unknown policy {fleet.settings.policy!r}; choose from {', '.join(POLICIES)}")
        self.fleet, self._requests = fleet, requests
        self._policy = POLICIES[fleet.settings.policy]
        self._mix: JobMix | None = None
        self._row_weights = 1 + np.sin(np.arange(1, len(fleet.installed) + 1)) ** 2
        hardware: dict[object, int] = {}
        kinds = zip(fleet.kind.T.tolist(), fleet.nodes, strict=True)
        keys = [(*cards, *sorted(node.labels.items())) for cards, node in kinds]
        self._hardware_key = np.pi * np.array([hardware.setdefault(key, len(hardware)) for key in keys])
        self._in_service = (fleet.kind > 0) & fleet.up

    def reset_job_mix(self) -> None:
        """Read the job mix again at the next placement."""
        self._mix = None

    def choose(self, matcher: Matcher, room: Floats, among: Flags | None = None) -> Choice | None:
        """Choose the best nodes and cards in `room`; None if the request does not fit."""
        fit = matcher.fit(room, among=among)
        at = np.flatnonzero(fit.nodes)
        wanted = matcher.request.nodes
        if len(at) < wanted:
            return None
        if len(at) > _FEW_NODES:
            at = self._without_duplicates(room, at, matcher)
        options = self._options(matcher, room, fit, at)
        factors = self._policy(matcher, options, self._job_mix, self._fill(room))
        # Rounding lets equal spots tie exactly, so that the first by name wins on every machine.
        score = factors["score"] = factors["score"].round(7)
        won = _best_gang(options, score, wanted) if wanted > 1 else np.array([score.argmax()])
        return Choice(matcher, fit, options, factors, won)

    def _job_mix(self) -> JobMix:
        if self._mix is None:
            self._mix = JobMix(self.fleet, self._requests())
        return self._mix

    def _fill(self, room: Floats) -> float:
        """Return the share of the cards in service that is taken."""
        free = self.fleet.free_parts(room)[self._in_service]
        return 1 - float(free.sum()) / max(len(free), 1)

    def _without_duplicates(self, room: Floats, at: Ints, matcher: Matcher) -> Ints:
        """Keep only as many nodes with the same cards and room as the job needs: the rest score alike."""
        state = ((room * self._row_weights[:, None]).sum(axis=0) + self._hardware_key)[at]
        keep = matcher.request.nodes
        if matcher.request.files.model:
            state += np.e * matcher.has_model[at]
        order = state.argsort(kind="stable")
        state = state[order]
        kept = np.ones(len(at), dtype=bool)
        kept[keep:] = state[keep:] != state[:-keep]
        return np.sort(at[order[kept]])

    def _options(self, matcher: Matcher, room: Floats, fit: Fit, at: Ints) -> Options:
        """List the ways to place one node's part: each card for a one-card job, else each node."""
        fleet, cards = self.fleet, fit.cards[:, at]
        if matcher.gpus == 1 and matcher.request.nodes == 1:
            if len(at) > _FEW_NODES:
                free_mb, kind = room[fleet.free][:, at], fleet.kind[:, at]
                cards[1:] &= ~(cards[:-1] & (free_mb[1:] == free_mb[:-1]) & (kind[1:] == kind[:-1]))
            which, position = np.nonzero(cards.T)
            at, picked = at[which], np.arange(fleet.width)[:, None] == position
        else:
            picked = pick_cards(matcher, room[:, at], at, cards)
        here = room[:, at]
        return Options(at, picked, here, matcher.charge(here, at, picked), picked_speed(matcher, at, picked))


def pick_cards(matcher: Matcher, room: Floats, at: Ints, cards: Flags) -> Flags:
    """Pick, for each column, the fullest of the fitting cards that are fastest together.

    A job runs at the speed of its slowest card, so faster cards than that one are taken last.
    """
    if not matcher.gpus:
        return cards
    fleet = matcher.fleet
    speed = np.where(cards, fleet.speed[:, at], 0)
    slowest = np.sort(speed, axis=0)[-matcher.gpus]
    order = np.lexsort((room[fleet.free], np.where(speed >= slowest, speed, np.inf)), axis=0)
    return np.asarray(order.argsort(axis=0) < matcher.gpus)


def _best_gang(options: Options, score: Floats, wanted: int) -> Ints:
    """Pick the best nodes among those with like cards; if no such set is large enough, the fastest."""
    order = np.argsort(-score, kind="stable")
    speed = options.speed[order]
    alike = [order[speed == slowest][:wanted] for slowest in sorted(set(speed.tolist()), reverse=True)]
    full = [group for group in alike if len(group) == wanted]
    if full:
        return np.sort(max(full, key=lambda group: float(score[group].sum())))
    return np.sort(order[speed >= np.sort(speed)[-wanted]][:wanted])
