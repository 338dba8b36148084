"""Borrowed workstations."""

import pytest

from tests.fleet.standins import card, plan
from tests.fleet.test_elastic import DDP, account

CARD = {"resources": {"gpus": 1}}


def process(vram_mb, **more):
    return {"pid": 4242, "vram_mb": vram_mb, "user": "ann", "command": "python train.py", **more}


@pytest.fixture
def lab(api, person, host, clock):
    """Ann owns desk. The clocks in Berlin go forward in the night after this Saturday noon."""
    clock.move("2027-03-27T12:00+01:00")
    ann, bob = person("ann"), person("bob")
    desk = host("desk", [card(0, attributed=True), card(1, attributed=True)])
    assert api.send("PATCH", "/nodes/desk", {"owner": "ann"}).status_code == 200
    return ann, bob, desk


def test_others_run_only_in_the_hours_of_the_hosts_own_zone_and_leave_before_they_end(api, lab, clock):
    _, bob, desk = lab
    desk.facts["time_zone"] = "Europe/Berlin"
    desk.sync()
    api.send("PATCH", "/nodes/desk", {"hours": "20:00-08:00"})
    too_long, fits = bob.submit(time_limit="11h30m", **CARD), bob.submit(time_limit="10h", **CARD)
    endless, filler = bob.submit(**CARD), bob.submit(preemptible=True, grace="1m", **CARD)
    assert desk.start() == []
    assert "lent only in the hours 20:00-08:00 (Europe/Berlin)" in bob.job(fits)["placement"]["summary"]
    assert bob.job(fits)["eta"]["start_p50_s"] == 8 * 3600 and bob.job(endless)["eta"]["start_p50_s"] is None
    clock.move("2027-03-27T20:00+01:00")
    assert sorted(desk.start()) == [fits, filler]
    assert (
        "would not be gone in time"
        in bob.send("PATCH", f"/jobs/{fits}", {"time_limit": "12h"}).json()["detail"]
    )
    desk.end(fits)
    clock.move("2027-03-28T07:58+02:00")
    assert not desk.told_to_stop(filler) and desk.start() == []
    clock.move("2027-03-28T07:59+02:00")
    assert desk.told_to_stop(filler)
    desk.end(filler, "exit_code")
    clock.move("2027-03-28T20:00+02:00")
    assert sorted(desk.start()) == [too_long, filler]


@pytest.mark.parametrize(
    ("theirs", "leaves"),
    [(process(400, computes=True), True), (process(6000), True), (process(700, command="Xorg"), False)],
)
def test_a_job_leaves_the_card_on_which_the_owners_work_appears_and_comes_back_later(
    lab, clock, theirs, leaves
):
    _, bob, desk = lab
    jobs = [bob.submit(time_limit="1h", **CARD) for _ in range(2)]
    desk.start()
    assert "belongs to ann" in bob.job(jobs[0])["placement"]["summary"]
    jobs.sort(key=lambda job: bob.job(job)["attempts"][0]["gpus"][0]["index"])
    desk.cards[0] |= {"processes": [theirs], "vram_used_mb": theirs["vram_mb"]}
    desk.sync(), plan()
    assert [bool(desk.told_to_stop(job)) for job in jobs] == [leaves, False]
    if leaves:
        desk.cards[0] |= {"processes": [], "vram_used_mb": 0}
        desk.end(jobs[0], "exit_code")
        assert desk.start() == [] and "in use by its owner, ann" in bob.job(jobs[0])["placement"]["summary"]
        clock.move(minutes=5)
        assert desk.start() == [jobs[0]]


def test_the_owner_takes_it_back_and_lends_it_again_and_their_own_jobs_run_meanwhile(lab):
    ann, bob, desk = lab
    borrower = bob.submit()
    desk.start()
    assert bob.post("/nodes/desk/reclaim").status_code == 403
    assert ann.post("/nodes/desk/reclaim", {"duration": "2h"}).json()["reclaimed_until"]
    own = ann.submit(**CARD)
    assert desk.told_to_stop(borrower) and "taken back for ann" in bob.events(borrower)[-1]
    desk.end(borrower, "exit_code")
    assert desk.start() == [own] and not desk.told_to_stop(own)
    assert ann.post("/nodes/desk/lend").json()["reclaimed_until"] is None
    plan()
    assert desk.start() == [borrower]


def test_the_owners_job_turns_out_as_few_borrowers_as_it_needs_whatever_their_priority(api, lab):
    ann, _, desk = lab
    urgent = [api.submit(priority=90, **CARD) for _ in range(3)]
    desk.start()
    own = ann.submit(priority=10, **CARD)
    [victim] = [job for job in urgent[:2] if desk.told_to_stop(job)]
    assert f"ann, who owns desk, needs it for job {own}" in api.events(victim)[-1]
    desk.end(victim, "exit_code")
    assert desk.start() == [own]


def test_a_job_that_could_be_stopped_there_prefers_any_other_node(lab, host):
    _, bob, _ = lab
    host("slow", [card(name="Tesla T4")])
    assert [bob.job(bob.submit(**CARD))["placement"]["nodes"] for _ in range(2)] == [["slow"], ["desk"]]


def test_only_its_owner_may_book_it_and_a_node_with_hours_alone_is_booked_within_them(api, lab):
    ann, bob, _ = lab
    wish = {"kind": "hold", "start_at": "2027-03-27T18:00+01:00"}
    assert "belongs to ann, who alone may book it" in bob.post("/jobs", wish).json()["detail"]
    own = ann.submit(None, **wish)
    api.send("PATCH", "/nodes/desk", {"owner": None, "hours": "20:00-08:00", "time_zone": "Europe/Berlin"})
    assert "next free slot begins at 2027-03-27T20:00:00+01:00" in bob.post("/jobs", wish).json()["detail"]
    plan()
    assert ann.job(own)["booking"]["node"] is None and "may not start" in ann.events(own)[-1]


def test_the_owners_preemptible_job_gives_way_to_their_own_urgent_job_alone(api, lab):
    ann, _, desk = lab
    own = ann.submit(priority=10, preemptible=True, resources={"gpus": 2})
    desk.start()
    api.submit(priority=90, **CARD)
    assert not desk.told_to_stop(own)
    ann.submit(priority=50, **CARD)
    assert desk.told_to_stop(own)


def test_a_borrower_is_not_stopped_for_the_owners_booking_of_another_node(api, lab, host, clock):
    ann, bob, desk = lab
    api.put("/projects/default", quota={"gpus": 1})
    borrower = bob.submit(**CARD)
    desk.start(), host("birch", [card()])
    booking = ann.submit(None, kind="hold", start_at=clock.after(hours=1), resources={"node": "birch"})
    clock.move(hours=1)
    assert not desk.told_to_stop(borrower) and f"Job {borrower} may" in ann.job(booking)["booking"]["warning"]


def test_an_elastic_job_leaves_the_reclaimed_nodes_at_once_and_goes_on(api, person, host):
    nodes, _ = [host(name) for name in "abc"], person("ann")
    job = api.submit(None, **DDP, ddp={"entry": "m.py:build", "min_nodes": 1})
    for node in nodes:
        node.start()
    nodes[0].report(job, metrics=account())
    for name in "bc":
        api.send("PATCH", f"/nodes/{name}", {"owner": "ann"})
        api.post(f"/nodes/{name}/reclaim")
    plan()
    assert [node.told_to_stop(job) for node in nodes] == [None, "preempted", "preempted"]


def test_a_node_without_an_owner_is_not_reclaimed(api, host):
    host("birch")
    assert "has no owner" in api.post("/nodes/birch/reclaim").json()["detail"]
