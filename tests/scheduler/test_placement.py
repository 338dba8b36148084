"""Where a job goes, and what room the running jobs leave it."""

from dataclasses import replace

import pytest

from scheduler import (
    POLICIES,
    Allocation,
    Card,
    CardUse,
    Files,
    Node,
    Request,
    Running,
    canonical_type,
    check_fit,
    default_usable_mb,
    largest_ram_mb,
    largest_vram_mb,
    plan,
    speed_from_tflops,
    table_speed,
    type_matches,
)
from tests.scheduler.builders import GIB, busy, job, node, places, snapshot, wait_of

LAB = (
    node("desktop", slots=3),
    Node("jetson", cards=(Card(0, "jetson-orin", 8192, unified=True),), slots=1),
    Node("cpu-box", cpus=16, ram_mb=65536, slots=1),
)


def only_start(nodes, one, running=(), **settings):
    (start,) = plan(snapshot(nodes, [one], running, **settings), 0).starts
    return start


def holding(reserved_mb, used_mb=0):
    return Running(job(99), (Allocation("a", (CardUse(0, reserved_mb, used_mb=used_mb),)),))


def largest_share_mb(nodes, running=()):
    """Found by asking, a whole GiB at a time."""
    states = {mb: snapshot(nodes, [job(1, vram_mb=mb)], running) for mb in range(GIB, 81 * GIB, GIB)}
    return max(mb for mb, state in states.items() if plan(state, 0, explain=()).starts)


def test_shares_may_fill_85_percent_of_a_discrete_card_and_60_of_a_unified_one():
    assert (default_usable_mb(24564), default_usable_mb(8192, unified=True)) == (20879, 4915)


def test_the_speed_score_of_a_4090_is_2_61_for_a_first_job_and_0_80_for_a_second():
    planned = plan(snapshot(LAB, [job(at, vram_mb=8000) for at in (1, 2)], policy="speed"), 0)
    assert [round(start.explanation.candidates[0].score, 2) for start in planned.starts] == [2.61, 0.80]


@pytest.mark.parametrize("policy", ["balanced", "speed"])
@pytest.mark.parametrize(("vram_mb", "fourth"), [(6000, []), (2000, ["jetson"])])
def test_three_of_four_jobs_share_the_desktop_and_a_small_fourth_takes_the_jetson(policy, vram_mb, fourth):
    planned = plan(snapshot(LAB, [job(at, vram_mb=vram_mb) for at in range(4)], policy=policy), 0)
    assert list(places(planned).values()) == ["desktop"] * 3 + fourth


def test_30_000_mib_fits_nowhere_in_the_lab():
    assert wait_of(plan(snapshot(LAB, [job(1, vram_mb=30_000)]), 0), 1).cause == "impossible"
    assert largest_vram_mb(Request(gpus=1), LAB) == 24 * GIB
    assert largest_ram_mb(Request(node="cpu-box"), LAB) == 65536


def test_a_job_waits_for_a_card_held_by_a_foreign_process_and_names_the_holder():
    card = Card(0, "a100", 80 * GIB, foreign_mb=79 * GIB, holder="vllm (pid 7, ann)")
    planned = plan(snapshot([Node("a", cards=(card,))], [job(1, vram_mb=20 * GIB)]), 0)
    assert "vllm (pid 7, ann) holds about 79 GiB" in wait_of(planned, 1).explanation.summary


def test_foreign_use_is_subtracted_once():
    nodes = [Node("a", cards=(Card(0, "a100", 80 * GIB, foreign_mb=30 * GIB),))]
    assert largest_share_mb(nodes, [holding(8 * GIB, used_mb=8 * GIB)]) == (68 - 30 - 8) * GIB


@pytest.mark.parametrize(("used_gib", "left_gib"), [(0, 60), (5, 60), (20, 48)])
def test_a_job_is_charged_the_larger_of_reserved_and_used(used_gib, left_gib):
    nodes = [node("a", type="a100", total_mb=80 * GIB)]
    assert largest_share_mb(nodes, [holding(8 * GIB, used_gib * GIB)]) == left_gib * GIB


@pytest.mark.parametrize(("foreign_mb", "starts"), [(400, True), (3000, False)])
def test_a_desktop_on_a_card_does_not_stop_a_whole_card_job_but_real_use_does(foreign_mb, starts):
    nodes = [Node("a", cards=(Card(0, "rtx-4090", 24564, foreign_mb=foreign_mb),))]
    assert bool(plan(snapshot(nodes, [job(1)]), 0).starts) == starts


@pytest.mark.parametrize("total_mb", [24564, 23028])
def test_24_gb_takes_the_whole_of_a_card_sold_as_24_gb_and_says_so(total_mb):
    nodes = [node("a", total_mb=total_mb)]
    planned = plan(snapshot(nodes, [job(1, vram_mb=24 * GIB), job(2, vram_mb=100, submitted_s=1)]), 1)
    (start,) = planned.starts
    assert start.allocations[0].cards[0].whole and "takes the whole card" in start.explanation.summary
    assert check_fit(Request(gpus=1, vram_mb=24 * GIB + 1), nodes).field == "vram"


def test_unified_memory_never_gives_more_than_its_usable_share():
    assert largest_vram_mb(Request(gpus=1), LAB[1:]) == 4915


def test_ram_and_vram_draw_on_unified_memory_together():
    assert check_fit(Request(gpus=1, vram_mb=4 * GIB, ram_mb=4 * GIB), LAB[1:2]) is None
    assert check_fit(Request(gpus=1, vram_mb=4 * GIB, ram_mb=5 * GIB), LAB[1:2]).field == "ram"
    state = busy([replace(LAB[1], slots=None)], [job(1, gpus=0, ram_mb=6 * GIB)], [job(2, vram_mb=3 * GIB)])
    assert "has 2 GiB of unified memory free" in wait_of(plan(state, 0), 2).explanation.summary


@pytest.mark.parametrize(("foreign_gib", "starts"), [(3, True), (5, False)])
def test_foreign_use_of_unified_memory_comes_out_of_the_part_held_back_first(foreign_gib, starts):
    orin = Node("orin", cards=(Card(0, "orin", 8 * GIB, unified=True, foreign_mb=foreign_gib * GIB),))
    assert bool(plan(snapshot([orin], [job(1, vram_mb=4 * GIB)]), 0).starts) == starts


def test_a_live_ram_reading_only_takes_room_away():
    def starts(available_gib, asked_gib):
        nodes = [Node("a", ram_mb=32 * GIB, ram_available_mb=available_gib * GIB)]
        return bool(plan(snapshot(nodes, [job(1, gpus=0, ram_mb=asked_gib * GIB)]), 0).starts)

    assert [starts(8, 8), starts(8, 9), starts(64, 33)] == [True, False, False]


def test_a_card_of_unknown_size_takes_only_whole_card_requests():
    nodes = [node("a", total_mb=None)]
    assert check_fit(Request(gpus=1), nodes) is None
    assert "unknown" in check_fit(Request(gpus=1, vram_mb=GIB), nodes).message


def test_mig_slices_serve_one_card_jobs_only():
    nodes = [node("a", 2, "NVIDIA A100-SXM4-40GB MIG 3g.20gb", 19968)]
    assert check_fit(Request(gpus=1), nodes) is None
    assert check_fit(Request(gpus=2), nodes).field == "gpus"


@pytest.mark.parametrize("policy", POLICIES)
def test_memory_is_never_summed_over_a_nodes_cards(policy):
    shares = [job(at, vram_mb=12 * GIB) for at in range(3)]
    assert len(plan(snapshot([node("a", 2)], shares, policy=policy), 0).starts) == 2


def test_an_idle_fleet_gives_the_fastest_card_wherever_it_is_listed():
    mixed = Node("b", cards=(Card(0, "t4", 15360), Card(1, "NVIDIA H100 80GB HBM3", 81559)))
    start = only_start([node("a"), mixed], job(1, vram_mb=4 * GIB))
    assert (start.allocations[0].node, start.allocations[0].cards[0].index) == ("b", 1)
    assert start.explanation.summary.endswith("this is the fastest suitable card with room.")


def test_an_admins_speed_overrides_the_table():
    tuned = Node("b", cards=(Card(0, "t4", 15360, speed=3.0),))
    assert only_start([node("a"), tuned], job(1)).allocations[0].node == "b"


@pytest.mark.parametrize(
    ("card", "rated_tflops"),
    {"4090": 165, "3090": 71, "5090": 210, "a100": 312, "a10": 125, "h100": 989, "b200": 2250}.items(),
)
def test_a_measured_speed_is_on_the_tables_scale(card, rated_tflops):
    # Cards for servers run into their power limit, and sustain about seven tenths of their rating.
    sustained = rated_tflops * (1 if card.isdigit() else 0.7)
    assert 0.6 < speed_from_tflops(sustained) / table_speed(card) < 1.5


def test_small_shares_go_together_and_leave_whole_cards_open():
    planned = plan(snapshot([node("a", 2), node("b", 2)], [job(at, vram_mb=5 * GIB) for at in range(4)]), 0)
    assert len({(s.allocations[0].node, s.allocations[0].cards[0].index) for s in planned.starts}) == 1


def test_a_gang_prefers_like_cards():
    nodes = [node("a", type="h100"), node("b", type="a100"), node("c", type="t4"), node("d", type="a100")]
    assert only_start(nodes, job(1, nodes=2)).explanation.nodes == ("b", "d")


def test_a_job_keeps_off_nodes_that_it_avoids_or_that_are_closed_to_its_user():
    nodes = [node("a", type="h100", open_to=frozenset()), node("b"), node("c", type="t4")]
    assert only_start(nodes, job(1, avoid=frozenset("b"))).explanation.nodes == ("c",)
    assert only_start(nodes, job(1, admin=True)).explanation.nodes == ("a",)


def test_a_run_on_a_node_or_card_that_has_left_the_inventory_takes_no_room():
    gone = Running(job(9), (Allocation("gone"), Allocation("a", (CardUse(5, 20879, whole=True),))))
    assert only_start([node("a")], job(1), [gone]).job_id == 1


def test_bad_inventories_and_policies_are_refused_by_name():
    with pytest.raises(ValueError, match="same name"):
        plan(snapshot([node("a"), node("a")]), 0)
    with pytest.raises(ValueError, match="choose from balanced"):
        plan(snapshot([node("a")], policy="fastest"), 0)


@pytest.mark.parametrize(
    ("name", "speed"),
    [
        ("NVIDIA H100 80GB HBM3", 2.0),
        ("NVIDIA A100-SXM4-80GB", 1.2),
        ("NVIDIA GeForce RTX 4090", 1.0),
        ("rtx4080", 0.72),
        ("rtx_3090", 0.55),
        ("NVIDIA GeForce RTX 3080", 0.45),
        ("Orin (nvgpu)", 0.06),
        ("jetson-nano", 0.02),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 0.6),
        ("something new", 0.5),
    ],
)
def test_the_speed_table_knows_nvml_names_and_short_ones(name, speed):
    assert table_speed(name) == speed


def test_card_types_match_by_whole_words():
    assert canonical_type("NVIDIA GeForce RTX 4090") == "rtx-4090"
    assert type_matches("NVIDIA A100-SXM4-80GB", ["h100", "A100"])
    assert not type_matches("NVIDIA A100-SXM4-80GB", ["a10"])
    assert not type_matches("V100M16", ["V100M32"])


@pytest.mark.parametrize("count", [2, 40])
def test_a_node_that_has_the_base_model_is_preferred_among_equals(count):
    nodes = [
        replace(node(f"n{n:02}"), models=frozenset({"lab/base"} if n == count - 1 else ()))
        for n in range(count)
    ]
    start = only_start(nodes, replace(job(1), request=Request(gpus=1, files=Files(model="lab/base"))))
    assert start.allocations[0].node == nodes[-1].name
    assert "it has the base model already" in start.explanation.summary


def test_a_node_needs_disk_for_the_base_model_unless_it_has_it():
    wants = replace(job(1), request=Request(files=Files(disk_mb=GIB, model="lab/base", model_mb=14 * GIB)))
    tight = replace(node("a"), disk_free_mb=10 * GIB)
    [wait] = plan(snapshot([tight], [wants]), 0).waits
    assert "of disk to spare, of the 15 GiB needed" in wait.explanation.summary
    assert only_start([replace(tight, models=frozenset({"lab/base"}))], wants).job_id == 1
