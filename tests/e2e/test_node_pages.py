"""Operating nodes from the browser and the CLI, and the energy of a real worker's cards."""

import contextlib
import re
import sqlite3
import time

import pytest
from playwright.sync_api import expect

from gpufleet import Client
from tests.support.browser import log_in
from tests.support.lab import gate
from tests.support.nvml import NOT_SUPPORTED, FakeDriver, card
from tests.support.waiting import until

DECLARED = """\
nodes:
  - {name: ash, labels: {room: lab2}, gpus: [{type: rtx-4090, vram_mb: 24564}, {type: t4, vram_mb: 15360}]}
  - {name: elm, labels: {room: lab2}}
"""
BUSY_W, UNUSED_W, IDLE_W = 300, 60, 20


@pytest.fixture(scope="module")
def lab(server, tmp_path_factory):
    """A worker on birch, whose cards draw constant power, and two nodes that are only declared."""
    driver = FakeDriver(tmp_path_factory.mktemp("driver"))
    driver.show(
        card(power=BUSY_W * 1000, utilization=90),
        card("Tesla T4", 15360, power=UNUSED_W * 1000, utilization=0),
        card("Tesla P4", 8192, power=IDLE_W * 1000, utilization=0),
        card("Tesla K80", 11441, power=NOT_SUPPORTED, utilization=0),
    )
    server.started_s = time.time()
    server.add_worker("birch", "--cpus", 8, env=driver.env)
    assert server.http.post("/nodes/import", content=DECLARED).is_success
    return server


@pytest.fixture(scope="module")
def page(browser, lab):
    opened = log_in(browser, lab)
    yield opened
    # The Django admin names no icon, so the browser asks for one.
    assert [problem for problem in opened.problems if "favicon" not in problem] == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def said(page):
    return page.locator("main > .notice[role=alert]").first


def test_energy_matches_a_hand_calculation_from_the_drivers_readings(lab, page, tmp_path):
    def report():
        usage = client.usage("project")
        return usage, {row.name: row for row in usage.rows if row.name in watts}

    client, watts = Client(lab.url, lab.connection.token), {"busy": BUSY_W, "unused": UNUSED_W}
    jobs = [
        lab.submit(gate(tmp_path / "go"), project=project, resources={"gpus": 1, "gpu_types": [kind]})
        for project, kind in (("busy", "rtx-4090"), ("unused", "t4"))
    ]
    assert "0.5 EUR per kWh" in lab.cli("energy-price", "0.5", "EUR").stdout
    until(lambda: sum(row.allocated_gpu_hours > 3 / 3600 for row in report()[1].values()) == 2)
    (tmp_path / "go").touch()
    assert [lab.ended(job)["state"] for job in jobs] == ["succeeded"] * 2

    with contextlib.closing(sqlite3.connect(lab.home / "gpufleet.sqlite3")) as database:
        held = """SELECT (julianday(exited_at) - julianday(placed_at)) * 86400 FROM jobs_launch
            JOIN jobs_reservation ON launch_id = jobs_launch.id ORDER BY gpu_id"""
        held_s = [seconds for (seconds,) in database.execute(held)]
    by_hand = {name: watts[name] * seconds / 3.6e6 for name, seconds in zip(watts, held_s, strict=True)}

    def matching():
        usage, rows = report()
        return {name: row.energy_kwh for name, row in rows.items()} == pytest.approx(
            by_hand, rel=0.002
        ) and usage

    usage = until(matching, lambda: f"{by_hand} in {report()[0]}")
    rows = {row.name: row for row in usage.rows}
    assert (rows["busy"].unused_kwh, rows["unused"].unused_kwh) == (0, rows["unused"].energy_kwh)
    # The card with no meter was read for as long as the others, so its unmetered time is everyone's time.
    read_s = sum(row.unmetered_gpu_hours for row in usage.unheld) * 3600
    assert 3 < read_s < time.time() - lab.started_s
    total_w = BUSY_W + UNUSED_W + IDLE_W
    assert usage.total.energy_kwh * 3.6e6 == pytest.approx(total_w * read_s, abs=total_w * 0.4)
    assert usage.total.cost == pytest.approx(usage.total.energy_kwh / 2, abs=1e-8)

    page.goto("/reports")
    page.get_by_label("Price of a kWh").fill("0,25")
    button(page, "Set the price").click()
    expect(page.locator("#energy")).to_contain_text("at 0.25 EUR a kWh")
    expect(page.locator("[data-energy-by=project]")).to_contain_text("Idle cards")


def test_a_cordoned_card_comes_back_with_put_back_in_service(lab, page):
    page.goto("/nodes/birch")
    page.select_option("#cordon-gpu", "1")
    page.fill("#cordon-reason", "noisy fan")
    button(page, "Cordon").click()
    expect(page.locator("#out-of-service")).to_contain_text("Card 1 is cordoned by an admin: noisy fan")
    button(page, "Put back in service").dblclick()
    expect(said(page)).to_contain_text("birch is back in service")
    assert not any(gpu["cordoned"] for gpu in lab.node("birch")["gpus"])


def test_a_refused_drain_keeps_its_text_and_a_cordon_says_that_the_deadline_stands(lab, page):
    page.goto("/nodes/birch")
    page.fill("#drain-deadline", "3")
    page.fill("#drain-reason", "new <b>disk</b>")
    button(page, "Drain").click()
    expect(page.locator("#drain")).to_contain_text("Deadline, from now: 3 has no unit")
    expect(page.locator("#drain-reason")).to_have_value("new <b>disk</b>")
    page.fill("#drain-deadline", "3h")
    button(page, "Drain").click()
    expect(said(page)).to_contain_text("birch is draining")
    page.fill("#cordon-reason", "later")
    button(page, "Cordon").click()
    expect(said(page)).to_contain_text("The drain's deadline stands: jobs still running in 3 h")
    assert lab.post("/nodes/birch/uncordon")["drain_at"] is None


def test_each_confirmation_names_its_action(lab, page):
    asked = []
    page.goto("/nodes/birch")
    for name in ("Revoke", "Declare dead", "Retire"):
        page.once("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss()))
        button(page, name).click()
    questions = [text.partition("?")[0] for text in asked]
    assert questions == ["Revoke the credential of birch", "Declare birch dead", "Retire birch"]
    assert lab.node("birch")["state"] == "online"


def test_settings_keep_refused_text_and_undo_nothing_that_was_changed_elsewhere(lab, page):
    page.goto("/nodes/birch")
    lab.cli(
        "nodes", "set", "birch", "--slots", 3, "--label", "room=lab1", "--trust-everyone", "--ram", "none"
    )
    page.get_by_label("Notes").fill("Loud.\nKeep the door shut.")
    page.get_by_label("Lending hours").fill("at night")
    button(page, "Save settings").click()
    expect(page.locator("#set")).to_contain_text("Lending hours: 'at' is not a day")
    page.get_by_label("Lending hours").fill("")
    page.get_by_label("Speed of card 1").fill("0.4")
    button(page, "Save settings").click()
    expect(said(page)).to_contain_text("card 1: speed from none to 0.4")
    node = lab.node("birch")
    assert (node["slots"], node["trust_everyone"], node["labels"]) == (3, True, {"room": "lab1"})
    assert node["notes"] == "Loud.\nKeep the door shut."


def test_the_nodes_of_a_label_are_changed_together(lab, page):
    page.goto("/nodes")
    expect(page.locator("[data-node=birch]")).to_contain_text(lab.get("/me")["version"])
    page.get_by_label("Label", exact=True).select_option("room=lab2")
    button(page, "Show").click()
    page.wait_for_url(re.compile("label="))
    page.get_by_label("Tick all").check()
    page.get_by_role("radio", name="Change").check()
    page.select_option("#many-setting", "slots")
    page.fill("#many-value", "0")
    page.press("#many-value", "Enter")
    expect(page.locator("#many")).to_contain_text("Value: must be 1 or more")
    page.fill("#many-value", "5")
    button(page, "Change 2 nodes").click()
    expect(said(page)).to_contain_text("elm: changed job slots from 1 to 5")
    assert [node["name"] for node in lab.get("/nodes")["items"] if node["slots"] == 5] == ["ash", "elm"]

    printed = lab.cli("nodes", "cordon", "--label", "room=lab2", "--reason", "moving").stdout
    assert re.findall(r"(\w+) is cordoned", printed) == ["ash", "elm"]
    assert (
        "No node is labelled room=lab9" in lab.cli("nodes", "uncordon", "-l", "room=lab9", check=False).stderr
    )


def test_the_admin_refuses_too_long_a_note_and_audits_an_edit_in_words(lab, page):
    page.goto("/admin/inventory/node/?q=ash")
    page.get_by_role("link", name="ash", exact=True).click()
    page.fill("#id_notes", "x" * 5001)
    button(page, "Save").click()
    expect(page.locator(".errorlist")).to_contain_text("has 5,001 characters; shorten it to 5,000")
    assert lab.http.patch("/nodes/ash", json={"add_labels": "floor=2"}).is_success
    page.fill("#id_notes", "x" * 5000)
    page.check("#id_trust_everyone")
    button(page, "Save").click()
    expect(page.locator(".messagelist")).to_contain_text("changed successfully")
    assert (
        "ash: trust everyone from no to yes; notes from none to xxx" in lab.get("/audit")["items"][0]["text"]
    )
    assert lab.node("ash")["labels"] == {"room": "lab2", "floor": "2"}


def test_an_export_with_unlike_cards_imports_again_and_a_label_changes_alone(lab, page, tmp_path):
    def preview(path):
        page.goto("/admin/inventory/node/import")
        page.set_input_files("[name=file]", path)
        button(page, "Preview").click()
        return page.locator("#content tbody tr")

    page.goto("/admin/inventory/node/")
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    expect(preview(download.value.path())).to_have_text([re.compile("nothing$")] * 3)

    (tmp_path / "labels.yaml").write_text("nodes:\n- {name: birch, labels: {room: lab3}}\n- {name: yew}\n")
    slots = lab.node("birch")["slots"]
    changes = [re.compile("added, with job slots 1"), re.compile("^birchlabels from [^;]* to room=lab3$")]
    expect(preview(tmp_path / "labels.yaml")).to_have_text(changes)
    button(page, "Import").click()
    expect(page.locator(".messagelist")).to_contain_text("1 added, 1 changed")
    assert (lab.node("birch")["labels"], lab.node("birch")["slots"]) == ({"room": "lab3"}, slots)
