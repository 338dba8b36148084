"""The submit form and the pages of jobs, adapters and the fleet in Chromium, with Back and double clicks."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.e2e.test_day import flaws_of
from tests.fleet.standins import card
from tests.fleet.test_adapters import SOUND
from tests.support.browser import log_in
from tests.support.lab import Lab
from tests.support.reporters import NEVER_OFFLINE, Reporter

LATER = "2099-01-01T00:00Z"
PHONE = {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), env=NEVER_OFFLINE) as started:
        yield started


@pytest.fixture(scope="module")
def birch(lab):
    return Reporter(lab, "birch", [card(index) for index in range(8)], cpus=64)


@pytest.fixture(scope="module")
def logged_in(lab, birch, browser):
    return log_in(browser, lab, timezone_id="Europe/Berlin")


@pytest.fixture
def page(logged_in):
    logged_in.set_viewport_size({"width": 1280, "height": 720})
    logged_in.goto("about:blank")
    logged_in.problems.clear()
    yield logged_in
    assert [one for one in logged_in.problems if not re.search("422|ERR_FAILED", one)] == []


def submitted(lab, page):
    page.click("#send")
    page.wait_for_url(re.compile(r"/jobs/\d+$"))
    return lab.job(page.url.rpartition("/")[2])


def pick(page, folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(text)
    page.set_input_files("#code-folder", folder)


def test_after_back_or_a_reload_the_folder_shown_is_the_one_sent_and_the_fields_are_kept(lab, page, tmp_path):
    old = lab.submit("python train.py", resources={"vram": "2GiB"})
    page.goto(f"/submit?job={old}")
    page.fill("#id_vram", "3GiB")
    pick(page, tmp_path / "first", "1")
    expect(page.locator("#code-status")).to_contain_text("This is first")
    first = submitted(lab, page)
    page.go_back()
    expect(page.locator("#code-status")).to_contain_text("This is first")
    again = submitted(lab, page)
    assert again["id"] != first["id"] and again["spec"] == first["spec"] and first["spec"]["code"]
    page.go_back()
    pick(page, tmp_path / "second", "2")
    expect(page.locator("#code-status")).to_contain_text("This is second")
    page.fill("#id_ram", "8")
    page.click("#send")
    expect(page.locator(".field:has(#id_ram) .problem")).to_contain_text("no unit")
    page.reload()
    expect(page.locator("#code-status")).to_contain_text("This is second")
    page.fill("#id_ram", "1GiB")
    spec = submitted(lab, page)["spec"]
    assert spec["code"] != first["spec"]["code"] and spec["resources"]["vram"] == "3GiB"


def test_after_a_broken_upload_no_job_goes_with_the_old_folder_or_without_one(lab, page, tmp_path):
    page.goto("/submit")
    page.fill("#id_command", "python train.py")
    pick(page, tmp_path / "old", "1")
    expect(page.locator("#code-status")).to_contain_text("This is old")
    page.route("**/api/v1/uploads", lambda route: route.abort(), times=1)
    pick(page, tmp_path / "new", "2")
    expect(page.locator("#code-status")).to_contain_text("broke off")
    expect(page.locator("#preview")).to_contain_text("Code folder: Is not uploaded")
    page.click("#send")
    expect(page.get_by_role("alert").first).to_contain_text("Nothing was submitted")
    expect(page.locator("#code-status")).to_contain_text("new is not uploaded")
    page.get_by_role("button", name="Remove").click()
    assert "code" not in submitted(lab, page)["spec"]


def test_a_clone_keeps_its_fields_and_folder_on_every_tab(lab, page, tmp_path):
    (tmp_path / "train.py").touch()
    job = json.loads(
        lab.cli("run", "--json", "--vram", "2GiB", "--code", tmp_path, "--", "python", "train.py").stdout
    )
    page.goto(f"/submit?job={job['id']}")
    page.get_by_label("Command", exact=True).first.check()
    expect(page.locator("#id_vram")).to_have_value("2GiB")
    page.fill("#id_name", "edited")
    page.get_by_role("radio", name="Job file").check()
    expect(page.locator("#fields-edited")).to_be_visible()
    page.get_by_role("radio", name="Command").check()
    spec = submitted(lab, page)["spec"]
    assert (spec["command"], spec["code"], spec["name"]) == ("python train.py", job["spec"]["code"], "edited")
    page.go_back()
    page.get_by_role("radio", name="Job file").check()
    page.get_by_role("button", name="Remove").click()
    assert "code" not in submitted(lab, page)["spec"]


def test_the_preview_refuses_a_cancelled_parent_and_code_with_no_folder(lab, page):
    parent = lab.submit("true", start_at=LATER)
    lab.post(f"/jobs/{parent}/cancel")
    page.goto("/submit")
    page.get_by_text("More options").click()
    page.fill("#id_after", f"#{parent}")
    expect(page.locator("#preview")).to_contain_text(f"After jobs succeed: Job {parent} was cancelled")
    page.get_by_role("radio", name="Job file").check()
    page.fill("#id_file", "command: python train.py\ncode: .")
    expect(page.locator("#preview")).to_contain_text("pick the folder to send")


def test_start_at_is_typed_and_shown_in_the_readers_zone(lab, page):
    page.goto("/submit?tab=hold&start_at=2099-07-01T10:00Z&node=birch")
    expect(page.get_by_label("Start at")).to_have_value("2099-07-01T12:00")
    expect(page.locator("#id_time_limit")).to_have_attribute("placeholder", "4h")
    expect(page.locator("#id_retries")).to_be_hidden()
    page.get_by_role("radio", name="Command").check()
    page.fill("#id_command", "true")
    page.get_by_label("Start at").fill("2099-03-29T02:30")
    assert "skip" in page.get_by_label("Start at").evaluate("picker => picker.validationMessage")
    page.get_by_label("Start at").fill("2099-01-31T18:00")
    expect(page.locator("#preview")).to_contain_text("31 Jan 2099, 18:00 CET")
    sent = submitted(lab, page)["spec"]["start_at"]
    assert datetime.fromisoformat(sent) == datetime(2099, 1, 31, 17, tzinfo=UTC)


def test_a_booking_that_clashes_is_offered_the_next_free_time(lab, page):
    start = (datetime.now(UTC) + timedelta(days=2)).replace(minute=0, second=0, microsecond=0)
    lab.submit(None, kind="hold", start_at=start.isoformat(), resources={"gpus": 8})
    page.goto(f"/submit?kind=hold&node=birch&start_at={start:%Y-%m-%dT%H:%M}Z")
    page.get_by_role("button", name="Use the next free time").click()
    expect(page.locator("#preview")).to_contain_text("Booked from")
    booked = datetime.fromisoformat(submitted(lab, page)["booking"]["start_at"])
    assert timedelta(hours=4) <= booked - start < timedelta(hours=5)
    expect(page.locator("#job-state")).to_have_text("Booked")


def test_the_priority_box_follows_the_job(lab, page):
    job = lab.submit("true", start_at=LATER)
    page.goto(f"/jobs/{job}")
    page.click("#edit summary")
    page.fill("#changes", "half typed")
    lab.post(f"/jobs/{job}/priority", priority=7)
    expect(page.locator("#priority")).to_have_value("7")
    expect(page.locator("#changes")).to_have_value("half typed")
    lab.post(f"/jobs/{job}/cancel")
    expect(page.locator("#priority")).to_have_count(0)


def test_a_double_click_on_a_button_that_makes_a_job_makes_one(lab, birch, page):
    settings = {"base_model": "lab/tiny", "dataset": "/data"}
    job = lab.submit(None, kind="adapter", adapter=settings, resources={"cpus": 1})
    birch.run(job)
    files = {
        "adapter_config.json": b'{"r": 16}',
        "adapter_model.safetensors": SOUND,
        "training.json": b'{"steps": 5}',
    }
    for name, data in files.items():
        birch.put(job, name, data)
    birch.finish(job)
    adapter = f"/adapters/{lab.ended(job)['adapter_id']}"
    buttons = [(adapter, "Merge into the base"), (adapter, "Continue"), (adapter, "Try it")]
    buttons += [(f"/submit?job={job}", "Submit"), (f"/jobs/{job}", "TensorBoard"), ("/jobs", "Start a shell")]
    for path, name in buttons:
        page.goto(path)
        before = lab.get("/jobs")["items"][0]["id"]
        if name == "Try it":
            page.fill("#prompt", "hello")
        with page.expect_event("load"):
            page.get_by_role("button", name=name, exact=True).dblclick(delay=30)
        assert lab.get("/jobs")["items"][0]["id"] == before + 1, name


def test_on_a_phone_the_leaderboard_shows_its_metric_and_a_chart_has_room_for_its_labels(lab, birch, page):
    grid = {name: ["a-rather-long-value"] for name in ("one", "two", "three")}
    sweep = lab.post("/sweeps", command="echo {one} {two} {three}", sweep=grid, goal="loss=min")
    birch.run(job := sweep["job_ids"][0])
    points = [{"step": step, "loss": -0.001234 * step} for step in (1, 2)]
    birch.finish(job, metrics="".join(f"{json.dumps(point)}\n" for point in points).encode())
    page.set_viewport_size(PHONE)
    page.goto(f"/sweeps/{sweep['id']}")
    expect(page.locator("#leaderboard td.ranked")).to_contain_text("-0.002")
    box = page.locator("#leaderboard td.ranked").bounding_box()
    assert box["x"] + box["width"] < PHONE["width"]
    expect(page.locator("#curves .panel")).to_have_attribute("data-points", "2")
    assert page.locator("#curves .u-over").evaluate("plot => plot.offsetLeft") >= 7 * len("-0.0025") + 15


def test_the_dense_view_keeps_the_queue_in_sight_and_its_filters_through_live_updates(lab, page):
    lab.submit("true", name="waits", start_at=LATER)
    nodes = [
        Reporter(lab, f"rack-{number:02}", [card(index, name="H100") for index in range(8)])
        for number in range(24)
    ]
    for size in (PHONE, {"width": 1280, "height": 720}):
        page.set_viewport_size(size)
        for view in ("detailed", "dense"):
            page.goto(f"/?view={view}")
            expect(page.locator("#active-queued li").first).to_be_in_viewport()
    page.get_by_label("Card type", exact=True).select_option("H100")
    expect(page).to_have_url(re.compile(r"\?view=dense&type=H100$"))
    page.get_by_label("Has free cards").check()
    expect(page).to_have_url(re.compile("free=1"))
    expect(page.locator(".node-tile")).to_have_count(24)
    page.fill("#node-search", "half typed")
    lab.post(f"/nodes/{nodes[0].name}/cordon", reason="new disk")
    expect(page.locator(".node-tile")).to_have_count(23)
    expect(page.locator("#node-search")).to_have_value("half typed")
    page.get_by_role("link", name="Detailed").click()
    expect(page.locator(".node")).to_have_count(23)
    page.goto("/?node=rack-0")
    assert list(flaws_of(page)) == []
