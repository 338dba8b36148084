"""Bookings and a borrowed workstation, with a real worker on a fake driver, through the CLI and Chromium."""

import os
import re
from datetime import datetime

import pytest
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.nvml import FakeDriver, card

CARD = {"resources": {"gpus": 1}}
SAVES_WHEN_STOPPED = (
    'cd "$GPUFLEET_CHECKPOINT_DIR"; cat saved 2> /dev/null; trap "echo resumed > saved; exit 1" TERM; '
    "echo working; sleep 600 & wait"
)


@pytest.fixture(scope="module")
def desk(server, tmp_path_factory):
    driver = FakeDriver(tmp_path_factory.mktemp("driver"))
    driver.show(card())
    server.add_worker("desk", "--cpus", 4, env=driver.env | {"TZ": "Asia/Tokyo"})
    return driver


@pytest.fixture(autouse=True)
def nothing_left(server):
    yield
    for job in server.get("/jobs", state=["queued", "running"])["items"]:
        server.post(f"/jobs/{job['id']}/cancel")
        server.ended(job["id"])


def test_a_booking_from_the_cli_turns_a_preemptible_job_out_and_gets_its_card(server, desk):
    filler = server.submit(SAVES_WHEN_STOPPED, preemptible=True, grace="2s", **CARD)
    server.printed(filler, "working")
    booking = server.cli_json("reserve", "--start", "+8s", "--for", "1h")
    clash = server.cli("reserve", "--start", "+30m", check=False)
    assert clash.returncode and f"hold {booking['id']}" in clash.stderr and "next free slot" in clash.stderr
    assert re.search(rf"{booking['id']} .* desk", server.cli("bookings").stdout)
    held = server.wait_for(booking["id"], lambda job: job["hold"])
    assert datetime.fromisoformat(held["started_at"]) >= datetime.fromisoformat(held["booking"]["start_at"])
    assert server.job(filler)["attempts"][0]["reason"] == "preempted"
    server.cli("release", booking["id"])
    server.printed(filler, "resumed")


def test_a_click_on_the_timeline_books_that_time_and_a_phone_shows_it_beside_now(server, desk, browser):
    page = log_in(browser, server, timezone_id="America/New_York")
    page.goto("/timeline?span=24+h")
    lanes = page.locator(".lanes").first
    lanes.click(position={"x": lanes.bounding_box()["width"] * 2 / 3, "y": 3})
    expect(page.locator("#preview")).to_contain_text("Booked on desk")
    page.click("#send")
    expect(page.locator("#placement")).to_contain_text("Booked on desk")
    [booking] = server.get("/bookings")["items"]
    ahead = datetime.fromisoformat(booking["booking"]["start_at"]) - datetime.fromisoformat(
        booking["submitted_at"]
    )
    assert ahead.total_seconds() == pytest.approx(8 * 3600, abs=1200)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto("/timeline")
    expect(page.locator("#bookings")).to_contain_text("desk, card 0")
    for shown in (page.locator(".lanes .booked"), page.locator(".axis b")):
        expect(shown).to_be_in_viewport()
    assert page.problems == []


def test_a_borrower_leaves_with_its_checkpoint_for_the_owners_work_and_when_asked(server, desk, browser):
    server.add_person("ann")
    server.cli("nodes", "set", "desk", "--owner", "ann")
    job = server.submit(SAVES_WHEN_STOPPED, time_limit="1h", **CARD)
    server.printed(job, "working")
    desk.show(card(held=[(os.getpid(), 400)]))
    server.wait_for(job, lambda job: "in use by its owner, ann" in job["placement"]["summary"])
    desk.show(card())
    page = log_in(browser, server)
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto("/nodes/desk")
    expect(page.locator("#lending")).to_contain_text("Card 0 is kept for ann")
    expect(page.locator("#hardware")).not_to_contain_text("outside gpufleet")
    page.click("#lend button")
    server.printed(job, "resumed\nworking")
    page.click("#reclaim button")
    server.wait_for(
        job, lambda job: re.search(r"taken back for ann until .*\+09:00", job["placement"]["summary"])
    )
    assert "lent again" in server.cli("nodes", "lend", "desk").stdout
    server.wait_for(job, lambda job: len(job["attempts"]) == 3)
