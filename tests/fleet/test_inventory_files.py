import codecs
import contextlib
import json
import re

import pytest
import yaml
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import transaction
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from fleet.accounts.models import User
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
        f"```csv\n{TABLE}```\n",
        TABLE.replace("labels", "labels,power").replace("floor=2", "floor=2,800 W"),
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


def test_a_file_with_one_label_changes_only_the_label_of_a_live_node(api, host, person):
    host(cards=[card(0), card(1)])
    person("ann")
    chosen = {"slots": 4, "owner": "ann", "hours": "Sat", "trust_everyone": True, "notes": "loud", "speed": 2}
    api.send("PATCH", "/nodes/birch", chosen)
    before = api.node("birch")
    file = "nodes:\n  - {name: birch, labels: {room: lab3}}\n  - {name: elm, hours: Sun}\n"
    preview = send(api, file, dry_run=True).json()
    assert preview["updated"] == {"birch": ["labels from none to room=lab3"]}
    assert preview["values"] == {"elm": ["job slots 1", "lending hours Sun", "cards none"]}
    send(api, file)
    assert api.node("birch") == before | {"labels": {"room": "lab3"}}


def test_what_a_file_does_not_say_about_cards_and_notes_is_kept(api):
    send(api, CLUSTER)
    api.send("PATCH", "/nodes/bench", {"gpu": 1, "usable_share": 0.5, "notes": "loud"})
    before = api.node("bench")["gpus"]
    assert send(api, "name,gpus\nbench,2\n").json()["unchanged"] == ["bench"]
    send(api, "nodes: [{name: bench, transport: ssh, gpus: [{type: jetson-orin}, {type: rtx-3090}]}]")
    bench = api.node("bench")
    assert [gpu | {"index": 0} for gpu in bench["gpus"]] == [gpu | {"index": 0} for gpu in before[::-1]]
    assert (bench["slots"], bench["notes"]) == (2, "transport: ssh\nloud")


def test_an_empty_cell_keeps_a_setting_and_says_so_and_none_clears_it(api, person):
    person("ann")
    header = "name,host,slots,labels,Trust everyone,Owner,Lending hours,Time zone,gpus,speed\n"
    send(api, header + "elm,e.test,2,a=b,Yes,Ann,19:00-08:00,europe/berlin,1,3\n")
    keys = ("host", "slots", "labels", "trust_everyone", "owner", "hours", "time_zone")
    filled = ["e.test", 2, {"a": "b"}, True, "ann", "19:00-08:00", "Europe/Berlin"]
    assert [api.node("elm")[key] for key in keys] == filled
    kept = send(api, header + "elm,,,,,,,,,\n").json()
    assert kept["unchanged"] == ["elm"] and "An empty owner leaves that of elm as it is" in " ".join(
        kept["notes"]
    )
    assert "An empty speed" in kept["notes"][-1]
    send(api, header + "elm,none,none,none,no,none,none,none,1,none\n")
    assert [api.node("elm")[key] for key in keys] == ["", None, {}, False, None, "", ""]
    assert Gpu.objects.get().speed is None


def test_an_unknown_owner_is_refused_by_row_and_nothing_is_imported(api):
    response = send(api, "name,owner\nelm,\nfir,nobody\n")
    assert (response.status_code, Node.objects.count()) == (422, 0)
    assert response.json()["detail"].startswith("row 3: owner: there is no person 'nobody'")


def test_unlike_cards_fit_one_row_of_a_table(api):
    send(api, CLUSTER)
    row = api.get("/nodes/export", format="csv").content.decode().splitlines()[1]
    assert ",2,rtx-3090|jetson-orin,24576|16384,discrete|unified,,,GPU-a GPU-b," in row
    assert "names 2 cards, but gpus is 3" in send(api, "name,gpus,gpu_type\nelm,3,a|b\n").json()["detail"]


@pytest.mark.parametrize("file_format", ["yaml", "json", "csv"])
def test_what_an_earlier_release_stored_exports_and_imports_again(api, host, file_format):
    host(cards=[card(0), card(1, name="T4")])
    Node.objects.update(notes="a long note\r\n" * 600)
    exported = api.get("/nodes/export", format=file_format)
    assert send(api, exported.content).json()["unchanged"] == ["birch"]
    assert "shorten it" in send(api, exported.content.replace(b"long", b"longer")).json()["detail"]


def test_two_workers_that_find_the_same_card_export_a_file_that_imports(api, host):
    for name in ("birch", "twin"):
        host(name, cards=[card(uuid="GPU-on-one-machine")])
    assert send(api, api.get("/nodes/export").content).status_code == 200
    assert api.node("twin")["differences"] == []


ODD = st.sampled_from(
    ["none", "-", "n/a", "=1+1", "'7", "'", "total", "a|b", "a;b=c", "{x", "[1]", "#1", "é ü"]
)
WORDS = ODD | st.text(st.sampled_from("ab1 ,;|=\"'#:-\u2028"), max_size=6)
CARDS = st.fixed_dictionaries(
    {"type": st.just("t4") | WORDS},
    optional={
        "uuid": st.uuids().map(str) | WORDS,
        "vram_mb": st.integers(1, 10**6),
        "memory_type": st.just("unified"),
        "usable_share": st.floats(0.01, 1),
        "speed": st.floats(0.001, 1000),
    },
)
SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "host": WORDS,
        "cpus": st.floats(0.01, 65536),
        "ram_mb": st.integers(1, 10**7),
        "slots": st.integers(1, 99),
        "labels": st.dictionaries(WORDS, WORDS, max_size=2),
        "trust_everyone": st.booleans(),
        "owner": st.sampled_from(["root", "na", "-x"]),
        "hours": st.just("Mon-Fri 19:00-08:00; Sat, Sun"),
        "time_zone": st.just("Europe/Berlin"),
        "notes": st.lists(WORDS | st.just("nodes:"), max_size=3).map("\n".join),
        "gpus": st.lists(CARDS, max_size=3),
    },
)


@settings(max_examples=25, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(
    st.dictionaries(
        st.sampled_from(["elm", "NA", "total", "007", "null", "name"]), SETTINGS, min_size=1, max_size=2
    )
)
def test_any_export_imports_again_unchanged_and_into_an_empty_fleet(api, fleet):
    with transaction.atomic():
        User.objects.bulk_create([User(username="na"), User(username="-x")])
        for name, chosen in fleet.items():
            Node.objects.create(name=name)
            assert api.send("PATCH", f"/nodes/{name}", chosen).status_code in (200, 422)
        files = {one: api.get("/nodes/export", format=one).content for one in ("json", "yaml", "csv")}
        for file in files.values():
            assert sorted(send(api, file).json().get("unchanged", ())) == sorted(fleet), file
            Node.objects.all().delete()
            send(api, file)
            assert api.get("/nodes/export", format="json").content == files["json"], file
        transaction.set_rollback(True)


def test_the_admin_imports_after_a_preview(api):
    url = "/admin/inventory/node/import"
    preview = api.browser.post(url, {"file": SimpleUploadedFile("nodes.csv", TABLE.encode())})
    assert b"added, with host oak.test; declared CPUs 48" in preview.content and not Node.objects.exists()
    api.browser.post(url, {"previewed": preview.context["previewed"]})
    assert Node.objects.count() == 2


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([TABLE, CLUSTER]), st.integers(0, 250), st.integers(0, 9), st.data())
def test_any_damage_gives_nodes_or_a_clear_refusal(file, at, cut, data):
    inserted = data.draw(st.binary(max_size=4) | st.text('",;:[]{}\n-&*!? 0', max_size=4).map(str.encode))
    with contextlib.suppress(InvalidInput):
        assert entries(file.encode()[:at] + inserted + file.encode()[at + cut :])
