"""Holds from a future time."""

from datetime import datetime

import pytest

from tests.fleet.standins import card, plan
from tests.fleet.test_sharing import ANSWER, submit, sweep

CARD = {"resources": {"gpus": 1}}


def wish(start_at, length="2h", **more):
    return {"kind": "hold", "start_at": start_at, "time_limit": length, **more}


def book(api, start_at, length="2h", **more):
    return api.submit(None, **wish(start_at, length, **more))


def why(api, job_id):
    placement = api.job(job_id)["placement"]
    return f"{placement['summary']} {placement['suggestion']}"


def test_a_booking_keeps_its_card_from_all_that_might_stay_and_starts_and_ends_on_time(person, host, clock):
    ann, bob, birch, start = person("ann"), person("bob"), host("birch", [card()]), clock.after(hours=3)
    booking = book(ann, start)
    assert ann.job(booking)["booking"] | {"start_at": 0, "end_at": 0} == {
        "start_at": 0, "end_at": 0, "node": "birch", "gpus": [0], "warning": "",
    }  # fmt: skip
    endless, too_long = bob.submit(**CARD), bob.submit(time_limit="3h", **CARD)
    short = bob.submit(time_limit="2h", **CARD)
    assert birch.start() == [short]
    birch.end(short)
    assert birch.start() == []
    for waiting in (endless, too_long):
        assert f"by ann (booking {booking})" in why(bob, waiting) and "preemptible" in why(bob, waiting)
    assert bob.job(endless)["eta"]["start_p50_s"] == pytest.approx(5 * 3600, abs=5)
    assert ann.job(booking)["eta"]["start_p50_s"] == ann.job(booking)["eta"]["start_p90_s"] == 3 * 3600

    clock.move(start)
    clock.move(seconds=20)
    assert birch.start() == [booking] and "as booked" in why(ann, booking)
    assert ann.job(booking)["hold"]["expires_at"] == ann.job(booking)["booking"]["end_at"]
    clock.move(hours=2, seconds=-20)
    assert birch.told_to_stop(booking)
    birch.end(booking, "expired")
    assert birch.start() == [endless]


def test_a_preemptible_job_fills_the_time_before_and_is_stopped_with_its_whole_grace(api, host, clock):
    birch, start = host("birch", [card()]), clock.after(hours=1)
    booking, filler = book(api, start), api.submit(preemptible=True, grace="5m", **CARD)
    assert birch.start() == [filler]
    clock.move(minutes=54)
    assert not birch.told_to_stop(filler)
    clock.move(seconds=58)
    assert birch.told_to_stop(filler) and f"(booking {booking})" in api.events(filler)[-1]
    birch.end(filler, "exit_code")
    assert birch.start() == [] and api.job(filler)["state"] == "queued"
    clock.move(start)
    assert birch.start() == [booking]


def test_a_clash_is_refused_with_the_next_free_slot_by_preview_and_submit_alike(api, person, host, clock):
    host("birch", [card()])
    first, ann = book(api, clock.after(hours=1)), person("ann")
    book(api, clock.after(hours=4))
    for route in ("/jobs/preview", "/jobs"):
        [error] = ann.post(route, wish(clock.after(hours=2))).json()["errors"]
        assert error["field"] == "start_at" and f"clashes with hold {first} of root" in error["message"]
        assert f"next free slot begins at {clock.after(hours=6)}" in error["message"]
    assert (
        "Booked on birch, card 0"
        in ann.post("/jobs/preview", wish(clock.after(hours=3), "1h")).content.decode()
    )
    between = book(ann, clock.after(hours=3), "1h")
    assert [job["id"] for job in ann.get("/bookings").json()["items"]] == [first, first + 1, between]
    api.post(f"/jobs/{first}/release")
    assert ann.post("/jobs", wish(clock.after(hours=1))).status_code == 201
    assert "next free slot" in api.post(f"/jobs/{first}/retry").json()["detail"]


def test_a_running_hold_is_a_clash_and_nothing_may_be_lengthened_into_a_booking(api, host, clock):
    birch = host("birch", [card(0), card(1)])
    hold, job = api.submit(None, kind="hold", time_limit="2h"), api.submit(time_limit="1h", **CARD)
    birch.start()
    both = {"resources": {"gpus": 2}}
    assert clock.after(hours=2) in api.post("/jobs", wish(clock.after(minutes=90), **both)).json()["detail"]
    booking = book(api, clock.after(hours=3), **both)
    assert api.post(f"/jobs/{hold}/extend", {"by": "1h"}).status_code == 200
    assert f"run into booking {booking}" in api.post(f"/jobs/{hold}/extend", {"by": "1m"}).json()["detail"]
    for limit, status in (("2h", 200), ("4h", 422), (None, 422)):
        assert api.send("PATCH", f"/jobs/{job}", {"time_limit": limit}).status_code == status


def test_its_maker_is_told_of_a_job_in_the_way_and_it_moves_to_the_first_card_that_is_sure(api, host, clock):
    birch = host("birch", [card(0), card(1)])
    jobs = [api.submit(**CARD) for _ in range(3)]
    birch.start()
    made = api.post("/jobs", wish(clock.after(hours=1))).json()
    [blocker] = [job for job in jobs[:2] if f"Job {job} may still be running" in made["booking"]["warning"]]
    assert "may start late" in api.events(made["id"])[-1]
    birch.end(sum(jobs[:2]) - blocker)
    moved = api.job(made["id"])["booking"]
    assert birch.start() == [] and not moved["warning"] and moved["gpus"] != made["booking"]["gpus"]
    assert "It was moved" in api.events(made["id"])[-1]


def test_one_that_is_late_gets_the_rest_of_its_time_or_fails_with_the_cause(api, host, clock):
    birch = host("birch", [card()])
    blocker = api.submit(**CARD)
    birch.start()
    missed, late = book(api, clock.after(hours=1), "1h"), book(api, ends := clock.after(hours=2), "1h")
    clock.move(ends)
    clock.move(minutes=30)
    assert api.job(missed)["state"] == "failed" and f"Job {blocker}" in api.job(missed)["detail"]
    assert not birch.told_to_stop(blocker)
    birch.end(blocker)
    assert birch.start() == [late]
    assert datetime.fromisoformat(api.job(late)["hold"]["expires_at"]).isoformat() == clock.after(minutes=30)


def test_it_leaves_a_node_that_is_taken_out_of_service_or_says_so(api, host, clock):
    host("ash", [card()]), host("birch", [card()])
    booking = book(api, clock.after(hours=1))
    for name, left in (("ash", "birch"), ("birch", "birch")):
        api.post(f"/nodes/{name}/cordon", {"reason": "dust"})
        plan(), plan()
        assert api.job(booking)["booking"]["node"] == left
    assert "birch is cordoned (dust)" in api.job(booking)["booking"]["warning"]
    assert "may start late" in api.events(booking)[-1]


def test_bookings_close_ranks_when_that_frees_a_card_for_a_job_that_waits(api, host, clock):
    birch = host("birch", [card(0), card(1)])
    first, long, last = (
        book(api, clock.after(hours=at), length) for at, length in ((1, "1h"), (3, "2h"), (4, "1h"))
    )
    endless = api.submit(**CARD)
    assert birch.start() == []
    api.post(f"/jobs/{long}/release")
    plan(), plan()
    assert (
        birch.start() == [endless] and api.job(first)["booking"]["gpus"] == api.job(last)["booking"]["gpus"]
    )
    assert "to free cards for jobs that wait" in api.events(last)[-1]


def test_editing_pausing_and_extending_keep_bookings_apart(api, host, clock):
    birch = host("birch", [card()])
    first, second = book(api, clock.after(hours=1)), book(api, clock.after(hours=4))
    assert api.send("PATCH", f"/jobs/{first}", {"start_at": clock.after(hours=3)}).status_code == 422
    assert api.send("PATCH", f"/jobs/{first}", {"start_at": clock.after(minutes=90)}).status_code == 200
    assert api.post(f"/jobs/{first}/extend", {"by": "30m"}).status_code == 200
    assert api.post(f"/jobs/{first}/extend", {"by": "1s"}).status_code == 422
    api.post(f"/jobs/{second}/pause")
    plan()
    book(api, clock.after(hours=5))
    assert "next free slot" in api.post(f"/jobs/{second}/resume").json()["detail"]
    assert api.send("PATCH", f"/jobs/{first}", {"start_at": None}).json()["booking"] is None
    plan()
    assert birch.start() == [first]


def test_bookings_count_against_limits_and_keep_their_part_of_them(api, person, host, clock):
    ann, birch = person("ann"), host("birch", [card(0), card(1), card(2)])
    api.send("PATCH", "/users/ann", {"max_gpus": 1})
    booking = book(ann, clock.after(hours=1))
    refusal = ann.post("/jobs", wish(clock.after(hours=2), project="new")).json()["detail"]
    assert "the limit of ann, 1 card" in refusal and clock.after(hours=3) in refusal
    endless, filler = ann.submit(**CARD), ann.submit(preemptible=True, **CARD)
    assert birch.start() == [filler] and f"Beside booking {booking}" in why(ann, endless)
    clock.move(minutes=59, seconds=30)
    assert birch.told_to_stop(filler)


@pytest.mark.parametrize(
    ("offset", "more", "said"),
    [
        ({"hours": -3}, {}, "in the past"),
        ({"days": 31}, {}, "30 d ahead"),
        ({"hours": 1}, {"after": [1]}, "no use"),
    ],
)
def test_a_booking_that_makes_no_sense_is_refused(person, host, clock, offset, more, said):
    host("birch", [card()])
    assert said in person("ann").post("/jobs", wish(clock.after(**offset), **more)).json()["detail"]


def test_a_job_whose_set_up_runs_on_into_a_booking_is_stopped(api, host, clock):
    birch = host("birch", [card()])
    book(api, clock.after(minutes=20))
    job = api.submit(time_limit="10m", **CARD)
    birch.sync()
    [birch.launches[job]] = birch.wanted
    birch.call(f"/launches/{birch.launches[job]}/claim", {"nonce": "one folder"})
    clock.move(minutes=19, seconds=30)
    assert birch.told_to_stop(job) == "preempted"


def test_it_avoids_a_card_whose_job_may_take_too_long_to_stop(api, host, clock):
    birch, job = host("birch", [card(0), card(1)]), api.submit(grace="30m", **CARD)
    birch.start(), api.post(f"/jobs/{job}/cancel")
    booking = book(api, clock.after(minutes=1))
    clock.move(minutes=1)
    assert birch.start() == [booking]


def test_nothing_is_stopped_for_a_booking_on_a_cordoned_node_and_each_new_obstacle_is_told(api, host, clock):
    birch = host("birch", [card()])
    booking, filler = book(api, clock.after(minutes=30)), api.submit(preemptible=True, **CARD)
    birch.start()
    for reason in ("dust", "dead fan"):
        api.post("/nodes/birch/cordon", {"reason": reason})
        plan()
    clock.move(minutes=30)
    assert not birch.told_to_stop(filler) and "dead fan" in api.events(booking)[-1]


def test_it_gives_up_a_card_that_no_longer_suits_it_or_that_its_quota_no_longer_allows(api, host, clock):
    birch = host("birch", [card(0), card(1), card(2)])
    typed = book(api, clock.after(hours=1), resources={"gpu_types": ["4090"]})
    large = book(api, clock.after(hours=1), resources={"gpus": 2}, project="other")
    birch.cards = [card(at, name="Tesla T4", uuid=f"GPU-new-{at}") for at in range(3)]
    birch.sync(), api.put("/projects/other", quota={"gpus": 1})
    clock.move(hours=1)
    assert birch.start() == [] and "has no place" in why(api, typed) and "over the quota" in why(api, large)
    assert birch.start() == [] and api.job(api.submit(resources={"gpus": 3}))["state"] == "running"


def test_no_adapter_on_a_shared_base_is_lengthened_into_a_booking(api, host, clock):
    birch, jobs = host("birch", [card()]), sweep(api, 2, time_limit="1h")
    birch.answer(**ANSWER), birch.start()
    book(api, clock.after(hours=2))
    assert [api.send("PATCH", f"/jobs/{job}", {"time_limit": "5h"}).status_code for job in jobs] == [422, 422]


def test_no_adapter_joins_a_base_whose_card_a_booking_needs_under_the_same_limit(api, person, host, clock):
    ann, birch = person("ann"), host("birch", [card()])
    api.send("PATCH", "/users/ann", {"max_gpus": 1})
    submit(ann, time_limit="1h"), birch.answer(**ANSWER), birch.start(), host("ash", [card()])
    book(ann, clock.after(hours=2), resources={"node": "ash"})
    endless, _ = submit(ann, {"lr": 1}), birch.answer(**ANSWER)
    assert ann.job(endless)["state"] == "queued"


def test_start_at_only_delays_an_ordinary_job(api, host, clock):
    birch = host("birch", [card()])
    delayed, other = api.submit(start_at=clock.after(hours=1), **CARD), api.submit(**CARD)
    assert birch.start() == [other] and api.job(delayed)["booking"] is None
    birch.end(other)
    assert birch.start() == []
    clock.move(hours=1)
    assert birch.start() == [delayed]
