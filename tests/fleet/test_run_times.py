"""Which runs count as run times, in estimates and on the accuracy page."""

import pytest

from fleet.planning import snapshots
from tests.fleet.standins import card, plan


def run(api, node, *ending, **more):
    job = api.submit("python train.py")
    node.start()
    plan()
    node.end(job, *ending, **more)


def estimate_s(api):
    return api.post("/jobs/preview", {"command": "python train.py"}).json()["eta"]["finish_p50_s"]


@pytest.mark.parametrize("restarted", [False, True])
def test_a_job_that_crashes_at_once_is_no_run_time(api, host, restarted):
    node = host()
    run(api, node, "exit_code", took_s=0.2)
    assert estimate_s(api) is None
    run(api, node, took_s=12)
    for _ in range(3):
        run(api, node, "exit_code", took_s=0.2)
    if restarted:
        snapshots.shared.cache_clear()
    assert estimate_s(api) == pytest.approx(12, abs=1)


def test_a_job_that_fails_after_an_hour_still_counts(api, host):
    run(api, host(), "exit_code", took_s=3600)
    assert estimate_s(api) == pytest.approx(3600, rel=0.1)


def test_a_hold_that_is_released_early_is_no_run_time_and_no_miss(api, host):
    node = host(cards=[card()])
    hold = api.submit(None, kind="hold")
    node.start()
    api.post(f"/jobs/{hold}/release")
    assert node.told_to_stop(hold)
    node.end(hold, "released", code=0, took_s=5)
    assert api.job(hold)["state"] == "succeeded"
    assert estimate_s(api) is None and "Nothing to compare yet" in api.page("/accuracy")
    for _ in range(2):
        run(api, node, took_s=12)
    [comparison] = api.browser.get("/accuracy").context["comparisons"]
    assert [one.actual_s for one in comparison.predictions] == [12]
