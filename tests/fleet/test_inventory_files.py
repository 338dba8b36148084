import codecs
import contextlib
import json
import re

import pytest
import yaml
from django.core.files.uploadedfile import SimpleUploadedFile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fleet.inventory.models import Gpu, Node, NodeEvent
from gpufleet.errors import InvalidInput
from gpufleet.inventory.parsing import read_inventory
from tests.fleet.standins import card

TABLE = """\
name,host,cpus,ram_mb,gpus,gpu_type,vram_mb,labels
oak,oak.test,48,262144,4,NVIDIA L40S,46068,floor=2
pine,,12,32768,0,,,
"""
CLUSTER = """\
nodes:
  - name: bench
    max_adapters: 2
    gpus:
      - {uuid: GPU-a, type: rtx-3090, vram_mb: 24576}
      - {uuid: GPU-b, type: jetson-orin, vram_mb: 16384, memory_type: unified}
  - {name: spare, transport: ssh, user: ops, cpu_cores: 4, gpus: []}
"""


def send(api, body, **params):
    return api.client.post("/api/v1/nodes/import", body, "application/octet-stream", query_params=params)


def entries(raw):
    return list(read_inventory(raw if isinstance(raw, bytes) else raw.encode()).entries.values())


def stored():
    return [list(model.objects.values()) for model in (Node, Gpu, NodeEvent)]


def test_a_table_and_a_cluster_file_import(api):
    assert send(api, TABLE).json()["created"] == ["oak", "pine"]
    send(api, CLUSTER)
    oak, bench, spare = (api.node(name) for name in ("oak", "bench", "spare"))
    assert (oak["labels"], oak["slots"], len(oak["gpus"])) == ({"floor": "2"}, None, 4)
    assert [(gpu["memory_type"], gpu["vram_usable_mb"]) for gpu in bench["gpus"]] == [
        ("discrete", 20889),
        ("unified", 9830),
    ]
    assert (bench["slots"], spare["slots"], spare["cpus"]) == (2, 1, 4)
    assert "ssh" in Node.objects.get(name="spare").notes


@pytest.mark.parametrize(
    "variant",
    [
        codecs.BOM_UTF8 + TABLE.replace("\n", "\r\n").encode(),
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t").encode("utf-16"),
        "Our machines, as of May\n\n" + TABLE + ",,,,,,,\n",
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace("name,host,cpus,ram_mb", "Name, Host, CPUs, RAM (MB)"),
        TABLE.replace("262144", '"262,144"').replace("46068", "46068.0"),
        TABLE.replace("262144", "256GiB").rstrip(),
    ],
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(variant):
    assert entries(variant) == entries(TABLE)


@pytest.mark.parametrize(
    "variant",
    [
        codecs.BOM_UTF8 + CLUSTER.replace("\n", "\r\n").encode(),
        "---\n# ours\n"
        + CLUSTER.replace("nodes", "Nodes").replace("name", "Name").replace("unified", "Unified"),
        json.dumps(yaml.safe_load(CLUSTER), indent="\t").encode("utf-16"),
    ],
)
def test_a_cluster_file_as_people_save_it_reads_like_the_clean_one(variant):
    assert entries(variant) == entries(CLUSTER)


@pytest.mark.parametrize("file", [TABLE, CLUSTER])
def test_importing_twice_changes_nothing(api, file):
    send(api, file)
    before = stored()
    result = send(api, file).json()
    assert (result["created"], result["updated"], stored()) == ([], {}, before)


def test_a_preview_says_what_would_change_and_changes_nothing(api):
    send(api, TABLE)
    before = stored()
    result = send(api, TABLE.replace(",48,", ",64,") + "yew,,1,1024,0,,,\n", dry_run=True).json()
    assert (result["created"], list(result["updated"]), result["applied"]) == (["yew"], ["oak"], False)
    assert stored() == before


def test_a_bad_table_names_each_row_and_changes_nothing(api):
    response = send(api, TABLE + "OAK,,1,1,0,,,\nelm,,4,lots,0,,,\nfir,,4,1024,1,t4,0,\nyew,,1,1,0,,,\n")
    assert response.status_code == 422
    assert [error["field"] for error in response.json()["errors"]] == ["row 4", "row 5", "row 6"]
    assert not Node.objects.exists()


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("nodes: []", "no nodes"),
        (CLUSTER.replace("spare", "bench"), "node 2 .*repeated"),
        (CLUSTER.replace("GPU-b", "GPU-a"), "GPU UUID .*repeated"),
        (CLUSTER.replace("max_adapters: 2", "max_adapters: 0"), "node 1 .*max_adapters"),
        (CLUSTER.replace("24576", "0"), "node 1 .*vram_mb"),
        (TABLE.replace("vram_mb", "vram_gb"), "did you mean vram_mb"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(api, file, words):
    assert re.search(words, send(api, file).json()["detail"])
    assert not Node.objects.exists()


@pytest.mark.parametrize("file_format", ["yaml", "json", "csv"])
def test_an_export_imports_again_without_a_change_and_holds_no_formula(api, host, file_format):
    send(api, TABLE)
    host(cards=[card(0), card(1)])
    Node.objects.filter(name="oak").update(notes="=1+1")
    exported = api.get("/nodes/export", format=file_format).content
    assert send(api, exported).json()["unchanged"] == ["birch", "oak", "pine"]
    assert b",=1+1" not in exported


def test_the_admin_imports_after_a_preview(api):
    url = "/admin/inventory/node/import"
    preview = api.browser.post(url, {"file": SimpleUploadedFile("nodes.csv", TABLE.encode())})
    assert b"oak" in preview.content and not Node.objects.exists()
    api.browser.post(url, {"previewed": preview.context["previewed"]})
    assert Node.objects.count() == 2


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([TABLE, CLUSTER]), st.integers(0, 250), st.integers(0, 9), st.data())
def test_any_damage_gives_nodes_or_a_clear_refusal(file, at, cut, data):
    inserted = data.draw(st.binary(max_size=4) | st.text('",;:[]{}\n-&*!? 0', max_size=4).map(str.encode))
    with contextlib.suppress(InvalidInput):
        assert entries(file.encode()[:at] + inserted + file.encode()[at + cut :])
