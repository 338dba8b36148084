"""A program that was written against any release keeps working."""

import copy
import json
from pathlib import Path

import pytest

from gpufleet import wire
from tests.releases import surface

HERE = Path(__file__).parent
each_release = pytest.mark.parametrize(
    "release", sorted(path.parent.name for path in HERE.glob("*/names.txt"))
)


@pytest.fixture
def routes(client, settings):
    settings.ALLOWED_HOSTS = ["testserver"]
    return client.get("/api/v1/openapi.json").json()


@each_release
def test_its_routes_take_and_answer_what_they_did(release, routes):
    assert (
        list(surface.breaks_in_routes(json.loads((HERE / release / "openapi.json").read_text()), routes))
        == []
    )


@each_release
def test_its_commands_options_and_python_names_are_there(release):
    assert set((HERE / release / "names.txt").read_text().splitlines()) - set(surface.names()) == set()


@pytest.mark.parametrize("protocol", [wire.PROTOCOL - 1, wire.PROTOCOL])
def test_a_worker_of_this_protocol_or_the_one_before_is_understood_and_understands(protocol):
    recorded = json.loads((HERE / f"protocol-{protocol}.json").read_text())
    assert list(surface.breaks_in_messages(recorded, surface.messages())) == []


def states_asked_for(paths):
    [state] = [one for one in paths["/api/v1/jobs"]["get"]["parameters"] if one["name"] == "state"]
    return state["schema"]["items"]["enum"]


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda paths, models: paths.pop("/api/v1/jobs/preview"), "POST /api/v1/jobs/preview is gone"),
        (lambda paths, models: models["Eta"]["properties"].pop("basis"), "eta.basis is gone"),
        (lambda paths, models: models["Job"]["properties"]["id"].update(type="string"), "id: string is new"),
        (lambda paths, models: models["Cordon"]["required"].append("gpu"), "gpu is newly required"),
        (lambda paths, models: models["JoinRequest"]["properties"]["uses"].update(maximum=5), "is tighter"),
        (lambda paths, models: paths["/api/v1/jobs"]["get"].update(operationId="x"), "another operationId"),
        (lambda paths, models: states_asked_for(paths).pop(), "its values have changed"),
    ],
)
def test_the_comparison_finds_a_break(routes, change, found):
    changed = copy.deepcopy(routes)
    change(changed["paths"], changed["components"]["schemas"])
    assert found in "\n".join(surface.breaks_in_routes(routes, changed))
