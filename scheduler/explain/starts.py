"""Explanations of why a job was placed where it was."""

import numpy as np

from ..cycle import Cycle, Started
from ..model import Loan, Running
from ..off_limits import latest_end_s
from ..placement import Choice
from ..results import Candidate, Explanation
from .format import count, describe_place, listed, size
from .rejections import Rejections

_WINS_BY = {
    "balanced": "this leaves the most room that other jobs can use",
    "speed": "this has the highest speed score",
    "best-fit": "this is the tightest fit",
    "first-fit": "this comes first by name",
}


def explain_booked_start(run: Running) -> Explanation:
    nodes = tuple(part.node for part in run.allocations)
    return Explanation(f"Placed on {describe_place(run.allocations)}, as booked.", nodes)


def explain_start(started: Started, cycle: Cycle) -> Explanation:
    """Explain a placement: a sentence, the scored runners-up, and the nearest rejected nodes."""
    choice = started.choice
    assert choice
    fleet = choice.matcher.fleet
    most = fleet.settings.max_candidates
    rejections = Rejections(choice.matcher, cycle, started.room)
    rejected = rejections.nearest(most, fitting=False)
    best, spare = _ranked(choice)
    # On a large fleet, runners-up and the rejected share the list.
    best = best[: max(len(choice.won), most - min(len(rejected), most // 3))]
    rejected = rejected[: max(most - len(best), 0)]
    shown = [int(choice.options.at[option]) for option in best] + rejected
    left = max(most - len(shown), 0)
    options = sorted(best + spare[:left], key=lambda o: (o not in choice.won, -choice.factors["score"][o], o))
    candidates = [_scored(choice, option) for option in options] + [rejections.candidate(c) for c in rejected]
    if choice.matcher.gpus == 1:
        for column in shown[: len(best)]:
            if len(candidates) < most:
                candidates += rejections.other_cards(column, None)[: most - len(candidates)]
    others = rejections.counts_by_cause(shown)
    nodes = tuple(part.node for part in started.run.allocations)
    return Explanation(
        _summary(started.run, choice, cycle), nodes, tuple(candidates), others and f"Other nodes: {others}."
    )


def _ranked(choice: Choice) -> tuple[list[int], list[int]]:
    """Return the best option of each node, winners first, and the options on those nodes' other cards."""
    most = len(choice.won) + 8 * choice.matcher.fleet.settings.max_candidates
    order = np.argsort(-choice.factors["score"], kind="stable")[:most].tolist()
    at = choice.options.at.tolist()
    best = {at[option]: option for option in choice.won.tolist()}
    spare = [option for option in order if best.setdefault(at[option], option) != option]
    return list(best.values()), spare


def _scored(choice: Choice, option: int) -> Candidate:
    fleet, options = choice.matcher.fleet, choice.options
    column = int(options.at[option])
    factors = {name: round(float(values[option]), 4) + 0.0 for name, values in choice.factors.items()}
    score = factors.pop("score")
    picked = [at for at, taken in enumerate(options.picked[:, option].tolist()) if taken]
    reason = "chosen" if option in choice.won else "fits"
    if picked:
        kind = fleet.kinds[fleet.kind[picked[0], column]]
        free_mb = options.room[fleet.free, option][picked].min()
        reason += f": {kind.type} with {size(free_mb)} free" if kind.total_mb else f": {kind.type}"
    gpu = fleet.cards[column][picked[0]].index if picked else None
    return Candidate(fleet.nodes[column].name, gpu, True, score, reason, factors)


def _summary(run: Running, choice: Choice, cycle: Cycle) -> str:
    parts, reservations = run.allocations, cycle.reservations
    request, cards = choice.matcher.request, parts[0].cards
    where = listed([part.node for part in parts])
    if len(parts) > 1:
        where += f", with {count(request.gpus, 'card')} each" if cards else ""
    elif cards:
        fleet, column = choice.matcher.fleet, int(choice.columns[0])
        kinds = fleet.kind[choice.options.picked[:, choice.won[0]], column].tolist()
        types = listed(sorted({fleet.kinds[kind].type for kind in kinds}))
        where += f", card{'s' * (len(cards) > 1)} {listed([str(use.index) for use in cards], 8)} ({types})"
    loans = [loan for at in choice.columns.tolist() if (loan := cycle.cluster.calendar.loans.get(at))]
    is_own = len(loans) == len(parts) and all(loan.owner and loan.owner == run.job.user for loan in loans)
    summary = f"Placed on {where}: {run.job.user + ' owns it' if is_own else _advantage(choice)}."
    if request.vram_mb and not request.exclusive and any(use.whole for part in parts for use in part.cards):
        summary += f" It takes the whole card, because {size(request.vram_mb)} is too much to share it."
    if holders := [
        reservations.reserved_for[column]
        for column in choice.columns.tolist()
        if column in reservations.reserved_for
    ]:
        summary += f" It starts ahead of job {holders[0]}, which it is not expected to delay."
    return summary + _warning_of_loan(run, loans, cycle)


def _warning_of_loan(run: Running, loans: list[Loan], cycle: Cycle) -> str:
    for loan in loans:
        if loan.owner not in ("", run.job.user):
            return f" {loan.node} belongs to {loan.owner}; if they need it, the job is stopped and requeued."
        lent_until_s = cycle.outlook.lent_until_s[cycle.cluster.fleet.column[loan.node]]
        if not loan.owner and latest_end_s(run) > lent_until_s:
            return f" {loan.node} is {loan.terms}; when those end, the job is stopped and requeued."
    return ""


def _advantage(choice: Choice) -> str:
    """Say in a clause why the chosen place won."""
    policy, speed, score = choice.matcher.fleet.settings.policy, choice.options.speed, choice.factors["score"]
    if choice.matcher.request.node:
        return "the job is pinned to this node"
    if np.count_nonzero(choice.fit.nodes) == len(choice.won) == len(speed):
        return "nothing else that suits the job has room"
    if policy == "balanced" and speed[choice.won].min() == speed.max() > speed.min():
        cards = (
            "this is the fastest suitable card"
            if _one_card(choice)
            else "these are the fastest suitable cards"
        )
        return f"{cards} with room"
    has_model = choice.factors.get("has_base_model")
    if has_model is not None and has_model[choice.won].min() > has_model.min():
        return "it has the base model already"
    return "the places with room are all equally good" if score.min() == score.max() else _WINS_BY[policy]


def _one_card(choice: Choice) -> bool:
    return choice.matcher.gpus == len(choice.won) == 1
