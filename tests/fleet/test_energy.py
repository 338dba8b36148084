"""Energy and waste, against sums made by hand. The clock is the test's, so they are exact."""

import csv
from datetime import UTC, datetime, timedelta

import pytest
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from fleet.accounts.models import AuditEntry
from fleet.core import locking
from fleet.inventory import power_log
from fleet.jobs.models import Attempt, Launch
from fleet.reports import energy
from tests.fleet.standins import card
from tests.fleet.test_sharing import ANSWER, job_file

HOUR_S = 3600


class Clock:
    def __init__(self):
        self.now = datetime(2025, 3, 12, 6, tzinfo=UTC)

    def placed(self, who, *command, **job):
        """Submit a job. The defaults of its rows have the real clock, so they are set to this one."""
        known = list(Launch.objects.values_list("pk", flat=True))
        job_id = who.submit(*command, **job)
        self.stamp(known)
        return job_id

    def stamp(self, known=()):
        new = Launch.objects.exclude(pk__in=known)
        Attempt.objects.filter(launches__in=new).update(placed_at=self.now, cards_since=None)
        new.update(placed_at=self.now)

    def run(self, node, hours):
        """Let time pass, with a reading every hour."""
        node.sync()
        for _ in range(hours):
            self.now += timedelta(hours=1)
            node.sync()


@pytest.fixture
def clock(monkeypatch, settings):
    settings.OFFLINE_AFTER_S, made = HOUR_S, Clock()
    monkeypatch.setattr(timezone, "now", lambda: made.now)
    return made


def drawing(index=0, watts=200, busy=90, **fields):
    return card(index, 24576, power_w=watts, utilization_pct=busy, **fields)


def report(api, by="user", **filters):
    energy.book()
    usage = api.get("/usage", by=by, **filters).json()
    usage["kwh"] = {
        row.get("name") or row["use"]: row["energy_kwh"] for row in usage["rows"] + usage["unheld"]
    }
    return usage


def test_energy_cost_and_waste_match_a_hand_calculation_everywhere(clock, api, host, person):
    node = host(cards=[drawing(0, 300), drawing(1, 50, 0), drawing(2, 20, 0), drawing(3, 100, used_mb=9000)])
    clock.placed(person("ann"), resources={"gpus": 1}, project="vision")
    hold = clock.placed(person("bob"), None, kind="hold", resources={"gpus": 1}, time_limit="8h")
    node.start()
    clock.run(node, 2)
    node.end(hold)
    node.cards[0] = drawing(0, 100, 1)
    clock.run(node, 1)
    api.put("/energy-price", price_per_kwh="0,25", currency="EUR")

    usage = report(api)
    # ann: 2 h at 300 W and 1 h at 100 W. Idle: 3 h at 20 W, and bob's card for 1 h at 50 W.
    assert usage["kwh"] == {"ann": 0.7, "bob": 0.1, "idle": 0.11, "outside": 0.3}
    assert usage["total"] == {"energy_kwh": 1.21, "cost": 0.3025, "unmetered_gpu_hours": 0}
    waste = [
        (row["cost"], row["unused_gpu_hours"], row["unused_kwh"], row["unused_cost"]) for row in usage["rows"]
    ]
    assert waste == [(0.175, 1, 0.1, 0.025), (0.025, 2, 0.1, 0.025)]
    assert report(api, "project")["kwh"] == {"vision": 0.7, "default": 0.1, "idle": 0.11, "outside": 0.3}
    assert report(api, user="bob")["kwh"] == {"bob": 0.1}
    for by in ("user", "day"):
        table = list(csv.DictReader(api.get("/usage.csv", by=by).content.decode().splitlines()))
        assert sum(float(row["cost"]) for row in table) == pytest.approx(0.3025)
    families = text_string_to_metric_families(api.client.get("/metrics").content.decode())
    found = {
        (one.name, one.labels.get("user") or one.labels.get("use")): one.value
        for each in families
        for one in each.samples
    }
    assert found["gpufleet_gpu_energy_joules_total", "ann"] == 0.7 * 3.6e6
    assert found["gpufleet_gpu_unused_seconds_total", "bob"] == 2 * HOUR_S
    assert ("gpufleet_gpu_unused_seconds_total", "idle") not in found
    assert all(words in api.page("/reports") for words in ("1.21 kWh", "0.30 EUR", "3.00 GPU-hours"))


def test_shares_split_a_cards_energy_with_each_other_and_with_foreign_use(clock, api, host, person):
    node = host(cards=[drawing(watts=400)])
    clock.placed(person("ann"), resources={"vram": "3GiB"})
    clock.run(node, 1)
    clock.placed(person("bob"), resources={"vram": "9GiB"})
    clock.run(node, 1)
    node.cards = [drawing(watts=400, used_mb=12288)]
    clock.run(node, 1)
    assert report(api)["kwh"] == {"ann": 0.4 + 0.1 + 0.05, "bob": 0.45, "outside": 0.2}


def test_adapters_on_one_base_split_its_card(clock, api, host):
    node = host(cards=[drawing()])
    for _ in range(2):
        api.submit(None, **job_file(resources={"gpus": 1}))
    node.answer(**ANSWER)
    node.start()
    clock.stamp()
    clock.run(node, 1)
    assert Launch.objects.exclude(base_launch=None).count() == 2
    assert report(api)["kwh"] == {"root": 0.2}


def test_a_reading_is_cut_where_a_job_starts_and_at_midnight(clock, api, host):
    clock.now -= timedelta(hours=6, minutes=30)
    node = host(cards=[drawing(watts=100, busy=0)])
    clock.now += timedelta(minutes=15)
    clock.placed(api, resources={"gpus": 1})
    clock.now += timedelta(minutes=45)
    node.sync()
    usage = report(api, "day")
    assert [row["energy_kwh"] for row in usage["rows"] + usage["unheld"]] == [0.025, 0.05, 0.025]
    assert usage["unheld"][0]["day"] == usage["rows"][0]["name"]


def test_a_job_that_only_sends_its_files_draws_nothing_and_that_is_known(clock, api, host):
    node = host(cards=[drawing(watts=100, busy=0)])
    job = clock.placed(api, resources={"gpus": 1})
    node.start()
    clock.run(node, 1)
    node.report(job, "exited", ending={"reason": "completed", "exit_code": 0}, size=100)
    clock.run(node, 2)
    usage = report(api)
    assert (usage["kwh"], usage["total"]["unmetered_gpu_hours"]) == ({"root": 0.1, "idle": 0.2}, 0)
    assert (usage["rows"][0]["allocated_gpu_hours"], usage["rows"][0]["unused_gpu_hours"]) == (3, 1)


def test_a_gap_and_a_card_without_a_meter_are_unknown_and_simulated_cards_stay_apart(
    clock, api, host, person
):
    nodes = [host("a", [drawing(), drawing(1)]), host("b", [card()]), host("c", [drawing(simulated=True)])]
    for node in nodes:
        clock.placed(person(node.name), resources={"gpus": 1, "node": node.name})
    for hours in (1, 5):
        clock.now += timedelta(hours=hours)
        for node in nodes:
            node.sync()
    usage = report(api)
    found = [
        (row["energy_kwh"], row["unmetered_gpu_hours"], row["unused_gpu_hours"]) for row in usage["rows"]
    ]
    assert found == [(0.2, 5, 0), (None, 6, None), (0.2, 5, 0)]
    assert [row["simulated"] for row in usage["rows"]] == [False, False, True]
    assert usage["total"] == {"energy_kwh": 0.4, "cost": None, "unmetered_gpu_hours": 16}


def test_a_heartbeat_costs_no_more_for_energy_and_neither_it_nor_booking_takes_the_lock(
    clock, api, host, monkeypatch
):
    node = host(cards=[drawing()])
    clock.run(node, 1)
    monkeypatch.setattr(locking, "exclusive", None)
    with CaptureQueriesContext(connection) as queries:
        clock.run(node, 1)
    assert not any("energy" in query["sql"] for query in queries)
    assert report(api)["total"]["energy_kwh"] == 0.4


def test_readings_count_once_if_taken_twice_or_if_the_database_was_away(clock, api, host, monkeypatch):
    def away(*_):
        raise OperationalError

    clock.run(host(cards=[drawing()]), 1)
    power_log.put(power_log.take() * 2)
    with monkeypatch.context() as patched, pytest.raises(OperationalError):
        patched.setattr(energy, "_store", away)
        energy.book()
    assert [report(api)["total"]["energy_kwh"] for _ in range(2)] == [0.2, 0.2]


def test_the_price_is_checked_audited_and_removed(api):
    for body in (
        {},
        {"price_per_kwh": 0.3},
        {"price_per_kwh": -1, "currency": "EUR"},
        {"price_per_kwh": "x"},
    ):
        assert api.send("PUT", "/energy-price", body).status_code == 422
    api.put("/energy-price", price_per_kwh=0.3, currency="EUR")
    assert api.put("/energy-price", price_per_kwh=0) == {"price_per_kwh": 0, "currency": "EUR"}
    assert AuditEntry.objects.latest("pk").text.endswith("from 0.3 EUR per kWh to 0 EUR per kWh")
    assert api.put("/energy-price", price_per_kwh=None) == api.get("/energy-price").json()
    assert api.get("/usage").json()["price_per_kwh"] is None
