"""Phrases about a job that the CLI and the pages share."""

from datetime import datetime

from gpufleet import schemas
from gpufleet.units import show_duration, show_range


def where(attempt: schemas.Attempt) -> str:
    places = []
    for node in attempt.nodes:
        indices = [str(card.index) for card in attempt.gpus if card.node == node]
        places.append(
            f"{node} card{'s' if len(indices) > 1 else ''} {', '.join(indices)}" if indices else node
        )
    return "; ".join(places) + (" (simulated)" if attempt.simulated else "")


def _in(p50_s: float | None, p90_s: float | None) -> str:
    if p50_s is None:
        return "unknown"
    return "any moment" if max(p50_s, p90_s or 0) < 1 else f"in {show_range(p50_s, p90_s)}"


def starts(eta: schemas.Eta) -> str:
    return _in(eta.start_p50_s, eta.start_p90_s)


def finishes(eta: schemas.Eta) -> str:
    return _in(eta.finish_p50_s, eta.finish_p90_s)


def ran_for(timed: schemas.Job | schemas.Attempt, now: datetime) -> str:
    return (
        show_duration(((timed.ended_at or now) - timed.started_at).total_seconds())
        if timed.started_at
        else ""
    )
