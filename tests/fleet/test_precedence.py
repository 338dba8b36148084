import asyncio

from fleet.server import precedence
from fleet.server.precedence import Precedence


def reports_taken_during_a_call(patience_s, count=10):
    """How many were taken while it went on, and how many in the end."""
    taken = []

    async def report(order):
        async with order.report(patience_s):
            taken.append(None)

    async def play():
        order = Precedence(reports_at_once=2)
        with order.call():
            reports = [asyncio.create_task(report(order)) for _ in range(count)]
            await asyncio.wait(reports, timeout=0.3)
            during = len(taken)
        await asyncio.wait(reports, timeout=10)
        return during, len(taken)

    return asyncio.run(play())


def test_reports_wait_for_a_call_and_go_on_when_it_ends(monkeypatch):
    monkeypatch.setattr(precedence, "HEAD_START_S", 60)
    assert reports_taken_during_a_call(patience_s=60) == (0, 10)


def test_reports_do_not_wait_out_their_patience_one_after_another(monkeypatch):
    monkeypatch.setattr(precedence, "HEAD_START_S", 60)
    assert reports_taken_during_a_call(patience_s=0.02, count=60) == (60, 60)


def test_a_long_download_does_not_hold_reports_up(monkeypatch):
    monkeypatch.setattr(precedence, "HEAD_START_S", 0.01)
    assert reports_taken_during_a_call(patience_s=60) == (10, 10)
