import datetime as dt
import gc
import json
import tracemalloc

import pytest

from fleet.core import sql
from fleet.inventory.models import Gpu, Node

pytestmark = pytest.mark.django_db


def stored(row):
    return {name: value for name, value in vars(row).items() if name != "_state"}


@pytest.mark.parametrize("microsecond", [0, 120000, 123456])
@pytest.mark.parametrize("value", [None, 0.1 + 0.2, 2**70, 'é😀"\\', [{}], json.loads("[" * 300 + "]" * 300)])
def test_a_row_is_read_as_the_orm_reads_it(value, microsecond):
    seen = dt.datetime(2026, 3, 29, 2, 30, 0, microsecond, dt.timezone(dt.timedelta(hours=5, minutes=30)))
    pk = Node.objects.create(name="one", facts={"value": value}, last_seen_at=seen).pk

    [ours] = sql.select(Node, pk=pk)

    assert stored(ours) == stored(Node.objects.get(pk=pk))
    assert (ours.facts, ours.last_seen_at, ours.last_seen_at.tzinfo) == ({"value": value}, seen, dt.UTC)


@pytest.mark.parametrize("many", [list, tuple, set, frozenset, lambda names: dict.fromkeys(names).keys()])
def test_any_collection_of_values_finds_its_rows(many):
    for name in ("ash", "birch", "cedar"):
        Node.objects.create(name=name)
    assert sorted(node.name for node in sql.select(Node, name=many(["ash", "cedar"]))) == ["ash", "cedar"]
    assert sql.update(Node, {"name": many(["ash", "birch"])}, notes="x") == 2
    assert sql.select(Node, name=many([])) == []


def test_related_rows_come_in_the_same_statement(django_assert_num_queries):
    node, bare = Node.objects.create(name="ash"), Node.objects.create(name="birch")
    gpus = [node.gpus.create(index=index, type="a100") for index in range(2)]
    with django_assert_num_queries(2):
        assert {gpu.node.name for gpu in sql.select(Gpu, "node")} == {"ash"}
        assert set(sql.joined(Node, "gpus")) == {(node, gpus[0]), (node, gpus[1]), (bare, None)}


def test_a_connection_does_not_keep_the_values_of_past_statements():
    tracemalloc.start()
    try:
        for number in range(20):
            Node.objects.filter(name="none").update(facts=[number, "x" * 10**6])
        gc.collect()
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert kept_bytes < 5 * 10**6
