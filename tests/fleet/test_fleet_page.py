"""The fleet page: its two views, its filters, and what is free to its reader."""

import html
import re
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from fleet.cluster import intervals, node_cache
from fleet.inventory.models import Gpu, Node
from tests.fleet.standins import card


def cards(count, **fields):
    return [card(index, **fields) for index in range(count)]


def change(name, **fields):
    Node.objects.filter(name=name).update(**fields)
    node_cache.forget()


def shown(reader, query=""):
    return [view.node.name for view in reader.browser.get(f"/?{query}").context["nodes"].rows]


def signs(reader):
    """The signs on each node's cards, in the dense view."""
    tiles = re.findall(r'class="node-tile .*?<b>(.*?)</b>(.*?)</a>', reader.page("/?view=dense"), re.DOTALL)
    return {name: "".join(re.findall(r'">(.)</i>', html.unescape(rest))) for name, rest in tiles}


def free(reader):
    return reader.browser.get("/").context["free_cards"]


def test_the_view_is_dense_for_many_nodes_or_many_cards_unless_the_address_says(api, host):
    def is_dense(query=""):
        return 'id="node-tiles"' in api.page(f"/?{query}")

    node = host("birch", cards(4))
    assert (is_dense(), is_dense("view=dense")) == (False, True)
    node.cards = cards(8)
    node.sync()
    assert (is_dense(), is_dense("view=detailed"), is_dense("view=detailed&part=live")) == (
        True,
        False,
        False,
    )
    assert "part=" not in api.page("/?part=live&free=1")


def test_filters_narrow_together(api, host, person):
    ann, _ = (
        person("ann"),
        [host("ash", cards(1)), host("birch", cards(2, name="H100")), host("cedar"), host("elm", cards(1))],
    )
    change("birch", labels={"room": "lab2"})
    change("cedar", labels={"room": "lab22"}, owner=ann.user)
    change("elm", cordon_reason="new disk")
    ann.submit(resources={"gpus": 1, "node": "ash"})
    wanted = {
        "node=IRC": ["birch"],
        "node=free": ["birch"],
        "label=room%3Dlab2": ["birch"],
        "type=H100": ["birch"],
        "state=cordoned": ["elm"],
        "free=1": ["birch"],
        "mine=1": ["ash", "cedar"],
        "mine=1&label=room%3Dlab22": ["cedar"],
        "type=A100": [],
    }
    assert {query: shown(ann, query) for query in wanted} == wanted
    assert shown(api, "mine=1") == [] and "No node matches" in api.page("/?mine=1")


def test_each_state_of_a_card_has_its_own_sign_and_only_its_owner_sees_a_star(api, host, person):
    ann, bob = person("ann"), person("bob")
    node = host("birch", cards(2))
    ann.submit(resources={"gpus": 1})
    bob.submit(resources={"vram": "4GiB"})
    node.cards += [card(2), card(3, used_mb=9000), card(4, problem="Xid 79")]
    node.sync()
    assert [signs(one)["birch"] for one in (ann, bob, api)] == ["★◐○▲✕", "●★○▲✕", "●◐○▲✕"]


@pytest.mark.parametrize("view", ["dense", "detailed"])
def test_cards_on_a_host_for_admins_are_not_free_to_a_member(api, host, person, view):
    ann, _ = person("ann"), host("birch", cards(2), isolates=False)
    assert (free(api), free(ann), shown(ann, "free=1")) == (2, 0, [])
    assert "only admins" not in api.page(f"/?view={view}")
    page = ann.page(f"/?view={view}")
    assert "Takes only admins" in page and "2 unused cards are not available to you" in page
    assert not re.search(r">(2|[\d.]+ GiB) free<", page)
    change("birch", trust_everyone=True)
    assert free(ann) == 2


def test_cards_on_a_node_with_no_job_slot_left_are_not_free(api, host):
    host("birch", cards(2))
    change("birch", slots=1)
    api.submit()
    assert free(api) == 0 and "Has no free job slot" in api.page("/")


def test_a_borrowed_card_is_free_to_others_only_while_it_is_lent(api, host, person):
    ann, bob, _ = person("ann"), person("bob"), host("birch", cards(2))
    change("birch", owner=ann.user, hours=f"{timezone.now() + timedelta(days=3):%a}")
    assert (free(ann), free(bob), signs(bob)["birch"]) == (2, 0, "\N{EN DASH}" * 2)
    assert "Lent only in the hours" in bob.page("/")
    change("birch", hours="")
    Gpu.objects.filter(index=0).update(owner_until=timezone.now() + timedelta(minutes=5))
    assert (free(ann), free(bob)) == (2, 1) and "in use by its owner, ann" in bob.page("/")


@pytest.mark.parametrize(("hours", "count", "sign"), [(0.5, 0, "\N{EN DASH}"), (5, 1, "◷"), (50, 1, "○")])
def test_a_booked_card_says_from_when_and_is_not_free_in_its_last_hour(api, host, person, hours, count, sign):
    host("birch", cards(1))
    start = timezone.now() + timedelta(hours=hours)
    person("ann").submit(None, kind="hold", start_at=start.isoformat())
    assert (free(api), signs(api)["birch"]) == (count, sign)
    assert (f"booked from {start:%a %H:%M} by ann" in api.page("/")) == (hours < 24)


def test_the_readers_own_jobs_come_first_in_the_queue(api, host, person):
    host("birch", cards(1))
    for _ in range(7):
        api.submit(resources={"gpus": 1})
    ann = person("ann")
    mine = ann.submit(resources={"gpus": 1})
    assert re.findall(r'<li id="job-(\d+)"', ann.page("/"))[0] == str(mine)


@pytest.mark.parametrize("view", ["dense", "detailed"])
def test_the_number_of_queries_does_not_grow_with_the_nodes(api, host, person, monkeypatch, view):
    monkeypatch.setattr(intervals._Count, "get", lambda count: 0)

    def queries_with(names):
        for name in names:
            host(name, cards(8))
            change(name, owner=(owner := person(f"of-{name}")).user)
            owner.submit(resources={"gpus": 1, "node": name})
        node_cache.forget()
        with CaptureQueriesContext(connection) as queries:
            api.page(f"/?view={view}&type=NVIDIA+GeForce+RTX+4090")
        return len(queries)

    assert queries_with("ab") == queries_with("cdefgh")
