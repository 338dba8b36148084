"""The dashboard in Chromium. No test reloads a page."""

import json
import re
import sys

import pytest
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.lab import gate
from tests.support.nvml import card
from tests.support.waiting import until

REPORTS_PROGRESS = (
    'for n in 1 2 3 4 5; do echo "{\\"step\\": $n, \\"total_steps\\": 10, \\"loss\\": 0.$((10 - n))}" '
    '>> "$GPUFLEET_METRICS_FILE"; sleep 0.4; done'
)


@pytest.fixture
def page(server, browser):
    if "birch" not in server.workers:
        server.add_worker("birch", "--simulate", "rtx-4090:24564", "--cpus", 4)
    page = log_in(browser, server)
    yield page
    assert [problem for problem in page.problems if "422" not in problem] == []
    page.context.close()


def test_a_job_from_the_form_shows_placement_eta_log_and_completion_live(server, page, tmp_path):
    server.run("sleep 1", resources={"gpus": 1})
    blocker = server.submit(gate(tmp_path / "free"), resources={"gpus": 1})
    page.get_by_role("link", name="Submit a job").first.click()
    page.fill("#id_vram", "8GiB")
    expect(page.locator("#preview")).to_contain_text("birch")
    script = f"echo '<b>hello</b>'; {REPORTS_PROGRESS}; {gate(tmp_path / 'go')}; echo bye"
    page.fill("#id_command", f'{script}; echo 1 > "$GPUFLEET_OUTPUT_DIR/result.txt"')
    page.click("#send")
    expect(page.locator("#job-state")).to_have_text("Queued")
    page.evaluate("window.neverReloaded = true")
    expect(page.locator("#eta-start")).to_have_text(re.compile("^(in |any moment)"))

    (tmp_path / "free").touch()
    server.ended(blocker)
    expect(page.locator("#job-state")).to_have_text("Running")
    expect(page.locator("#placement .decision")).to_contain_text("birch")
    expect(page.locator("#log")).to_have_text("<b>hello</b>\n")
    expect(page.locator("#charts .panel")).to_have_attribute("data-points", "5")
    expect(page.locator("#eta-basis")).to_contain_text("progress")
    expect(page.locator("#eta-finish")).to_have_text(re.compile("^in "))

    (tmp_path / "go").touch()
    expect(page.locator("#job-state")).to_have_text("Succeeded")
    expect(page.locator("#log")).to_contain_text("bye")
    expect(page.locator("#artifacts")).to_contain_text("result.txt")
    assert page.evaluate("window.neverReloaded")


def test_a_mistake_in_the_form_is_shown_at_its_field_and_nothing_typed_is_lost(page):
    page.goto("/submit")
    page.fill("#id_command", "python train.py")
    page.fill("#id_vram", "8")
    expect(page.locator("#preview")).to_contain_text("has no unit")
    page.click("#send")
    expect(page.locator(".field:has(#id_vram) .problem")).to_contain_text("write 8GiB")
    expect(page.locator("#id_command")).to_have_value("python train.py")


def test_100000_progress_updates_are_one_line_and_cancel_works(server, page):
    code = "import time\nfor n in range(100000): print(f'\\r{n + 1} done', end='')\ntime.sleep(600)"
    job = server.submit([sys.executable, "-c", code])
    page.goto(f"/jobs/{job}")
    expect(page.locator("#log")).to_have_text("100000 done")
    assert server.log(job).count(b"\r") == 100000
    page.on("dialog", lambda dialog: dialog.accept())
    page.click("#cancel button")
    expect(page.locator("#job-state")).to_have_text("Cancelled")


def test_a_cards_memory_changes_on_the_page_and_typed_text_stays(server, page, driver):
    driver.show(card(used_mb=1024))
    server.add_worker("cedar", env=driver.env)
    page.goto("/nodes/cedar")
    page.fill("#cordon-reason", "half typed")
    driver.show(card(held=[(server.server.popen.pid, 7168)]))
    expect(page.locator(".card").first).to_contain_text("7 GiB used")
    expect(page.locator("#attention")).to_contain_text("held outside gpufleet")
    expect(page.locator("#cordon-reason")).to_have_value("half typed")
    page.click("button[value=cordon]")
    until(lambda: server.node("cedar")["reason"] == "half typed")


def test_a_lost_connection_shows_and_heals(new_lab, browser):
    lab = new_lab()
    page = log_in(browser, lab)
    expect(page.locator("#connection")).to_have_text("Live")
    lab.server.kill()
    expect(page.locator("#connection")).to_contain_text("Connection lost")
    lab.start_server_again()
    lab.submit("true", name="sent-meanwhile", wait_for_hardware=True)
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator("#active")).to_contain_text("sent-meanwhile")


def test_steps_that_restart_or_are_left_out_are_charted_alike_on_the_job_and_sweep_pages(server, page):
    points = []
    for epoch in range(3):
        points += [{"epoch": epoch, "step": step, "loss": 1} for step in (0, 5)]
        points += [{"step": 10, "val": {"loss": 1}}, {"accuracy": 1}]
    lines = "".join(f"echo '{json.dumps(point)}'; " for point in points)
    sweep = server.post("/sweeps", command=f'({lines}) >> "$GPUFLEET_METRICS_FILE" # {{n}}', sweep={"n": [1]})
    job = server.ended(sweep["job_ids"][0])["id"]
    for path in (f"/jobs/{job}", f"/sweeps/{sweep['id']}"):
        page.goto(path)
        for name, count, last in (("loss", 6, 25), ("val.loss", 3, 30), ("accuracy", 3, 30)):
            chart = page.locator(".charts .panel").filter(has_text=re.compile(f"^{name} "))
            expect(chart).to_have_attribute("data-points", str(count))
            expect(chart).to_have_attribute("data-last", str(last))


def test_one_click_takes_the_suggestion_and_the_page_edits_a_running_jobs_limit(server, page):
    blocker = server.submit("sleep 600", resources={"vram": "12GiB"})
    job = server.submit("sleep 600", resources={"vram": "16GiB"})
    page.goto(f"/jobs/{job}")
    page.get_by_role("button", name="Apply this change").click()
    expect(page.locator("#job-state")).to_have_text("Running")
    page.click("#edit summary")
    page.fill("#changes", "time_limit = 3h")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#details")).to_contain_text("3 h")
    page.goto("/jobs?state=running")
    page.once("dialog", lambda question: question.accept())
    page.get_by_role("button", name="Cancel your 2 matching jobs").click()
    assert [server.ended(one)["state"] for one in (blocker, job)] == ["cancelled"] * 2
