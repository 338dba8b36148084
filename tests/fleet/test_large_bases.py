"""Sizing a fine-tune whose base fits no card: shards, streaming, and what the preview compares."""

import pytest

from fleet.accounts.models import User
from tests.fleet.standins import card
from tests.fleet.test_sharing import base_launches, job_file, reserved_mb, submit, sweep

# About those of a model of 14 billion weights, in bf16.
LARGE = {"weights_mb": 28000, "adapter_mb": 800, "activations_mb": 22000, "recomputed_mb": 3200}
LARGE |= {"window_mb": 1600, "unstreamed_mb": 2, "block_mb": 1500, "head_mb": 1500, "active_weights": 14e9}
ROOMY = {"ram_total_mb": 128 * 1024, "ram_available_mb": 120 * 1024}


def chosen(api, job):
    return next(one for one in api.job(job)["memory"]["layouts"] if one["chosen"])


def told(node, job):
    return node.orders[job]["spec"]["adapter"]


@pytest.mark.parametrize("resources", [{}, {"resources": {"gpus": 2}}], ids=["left open", "two cards"])
def test_a_base_too_large_for_one_card_is_sharded_over_two(api, host, resources):
    node = host(cards=[card(0), card(1), card(2)], **ROOMY)
    job = submit(api, {"base_model": "lab/base-14B"}, **resources)
    assert "estimating" in api.job(job)["placement"]["summary"]
    node.answer(**LARGE)
    assert node.start() == [job] and len(api.job(job)["attempts"][0]["gpus"]) == 2
    assert told(node, job)["shard"] is True
    assert "so it is sharded over 2 cards" in api.job(job)["memory"]["choice"]
    assert "Streamed from" in api.page(f"/jobs/{job}") and "quantize: 4bit" in "".join(api.events(job))


def test_on_one_card_it_streams_from_ram_that_it_reserves_or_else_from_disk(api, host):
    node = host(cards=[card()], **ROOMY)
    job = submit(api)
    node.answer(**LARGE)
    assert node.start() == [job] and told(node, job)["offload"] == "ram"
    layout = chosen(api, job)
    assert (
        layout["kind"] == "streamed"
        and 16000 < layout["ram_mb"] == node.orders[base_launches(node)[0]]["ram_mb"]
    )
    for slower in (submit(api, {"offload": "disk"}), submit(api, resources={"vram": "auto", "ram": "8GiB"})):
        assert chosen(api, slower)["summary"] == "streamed from disk"
        assert chosen(api, slower)["step_s"] > layout["step_s"]


def test_between_nodes_it_shards_only_over_a_link_that_was_tested_as_fast(api, host, monkeypatch):
    nodes = [host(name, cards=[card()], **ROOMY) for name in ("birch", "elm")]
    job = submit(api)
    for node in nodes:
        node.answer(**LARGE)
    assert chosen(api, job)["kind"] == "streamed"
    monkeypatch.setattr("fleet.diagnostics.links.mbit_per_s_between", lambda *_: 200_000)
    assert chosen(api, submit(api))["summary"] == "sharded over 2 cards on 2 nodes"


@pytest.mark.parametrize(
    ("adapter", "more", "obstacle"),
    [
        ({"shard": False}, {}, "shard is false"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({}, {"resources": {"vram": "12GiB"}}, "asks for one card"),
        ({}, {"resources": {"gpus": 2, "vram": "auto"}, "ddp": {"policy": "cadence"}}, "ddp section"),
        ({}, {}, "its limit is 1 card"),
    ],
)
def test_what_rules_out_shards_is_named_and_it_streams(api, host, adapter, more, obstacle):
    node = host(cards=[card(0), card(1)], **ROOMY)
    User.objects.update(max_gpus=1 if "limit" in obstacle else None)
    submit(api, adapter, **more)
    node.answer(**LARGE)
    job = submit(api, adapter, **more)
    [sharded] = [one for one in api.job(job)["memory"]["layouts"] if one["kind"] == "sharded"]
    assert obstacle in sharded["obstacle"] and chosen(api, job)["kind"] == "streamed"


def test_a_card_counts_with_its_true_size_and_not_the_one_that_it_is_sold_as(api, host):
    node = host(cards=[card(total_mb=1590)], **ROOMY)
    job = submit(api)
    small = {"weights_mb": 700, "adapter_mb": 10, "activations_mb": 40, "recomputed_mb": 40}
    node.answer(**small, window_mb=120, block_mb=110, head_mb=110, active_weights=1e8)
    assert (chosen(api, job)["kind"], chosen(api, job)["memory_mb"]) == ("streamed", 1590)


def test_a_job_that_began_before_its_estimate_is_left_to_its_trainer(api, host):
    node = host(cards=[card()], **ROOMY)
    job = submit(api, resources={"gpus": 1})
    node.answer(**LARGE)
    assert node.start() == [job] and "offload" not in told(node, job)
    assert "streams what doesn't fit" in api.job(job)["memory"]["choice"]


def test_with_no_way_to_hold_it_the_refusal_names_each(api, host):
    node = host(cards=[card()], **ROOMY)
    job = submit(api, {"offload": "none"})
    node.answer(**LARGE)
    detail = api.job(job)["detail"]
    assert api.job(job)["state"] == "failed" and "offload is none" in detail and "In 4 bits" in detail


@pytest.mark.parametrize("cards", [1, 2], ids=["streamed", "sharded"])
def test_a_sweep_shares_the_base_and_so_each_fetch(api, host, cards):
    node = host(cards=[card(n, name="NVIDIA RTX 5090", total_mb=32607) for n in range(cards)], **ROOMY)
    jobs = sweep(api, 4)
    node.answer(**LARGE | {"weights_mb": 32000})
    assert (sorted(node.start()), len(base_launches(node))) == (jobs, 1)
    assert chosen(api, jobs[0])["gpus"] == cards


def test_a_job_that_fits_is_sized_as_ever_and_its_preview_compares_the_ways(api, host):
    node = host(cards=[card(n, name="NVIDIA H100 80GB HBM3", total_mb=81559) for n in range(2)], **ROOMY)
    job = submit(api)
    node.answer(**LARGE)
    assert node.start() == [job] and told(node, job)["offload"] == "none"
    assert (api.job(job)["memory"]["layouts"], reserved_mb(api)) == ([], 56871)
    layouts = api.post("/jobs/preview", job_file()).json()["layouts"]
    assert [(one["kind"], one["chosen"]) for one in layouts] == [
        ("whole", True),
        *((kind, False) for kind in ("sharded", "streamed", "4bit")),
    ]
    assert all(one["step_s"] > 0 and one["memory_mb"] >= one["least_mb"] for one in layouts)


def test_before_any_estimate_the_preview_goes_by_the_name(api, host):
    host(cards=[card(n, name="NVIDIA A100-SXM4-40GB", total_mb=40960) for n in range(4)], **ROOMY)
    preview = api.post("/jobs/preview", job_file({"base_model": "lab/Base-32B"})).json()
    assert [one["summary"] for one in preview["layouts"] if one["chosen"]] == ["sharded over 3 cards"]
    assert "by the model's name" in " ".join(preview["notes"])


@pytest.mark.parametrize(
    ("adapter", "more", "field"),
    [
        ({"shard": True}, {"resources": {"gpus": 1}}, "adapter.shard"),
        ({"shard": True, "offload": "ram"}, {}, "adapter.shard"),
        ({"offload": "disk", "quantize": "4bit"}, {}, "adapter.quantize"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(api, adapter, more, field):
    assert [one["field"] for one in api.post("/jobs", job_file(adapter, **more)).json()["errors"]] == [field]
