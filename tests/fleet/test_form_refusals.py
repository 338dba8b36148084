"""The submit form's preview refuses what Submit refuses, and both speak of the form's own fields."""

import html
import json
import re

import pytest

from fleet.dashboard.forms import SubmitForm
from fleet.jobs.models import Job
from tests.fleet.standins import card
from tests.fleet.test_form import FINE_TUNE, clone, send

COMMAND = {"kind": "command", "command": "true"}
RAW = r"match pattern|unable to parse|valid (integer|number|datetime|string|list)|should|/api|`gpufleet "


@pytest.fixture(autouse=True)
def node(host):
    return host("birch", [card()])


def problems(api, path, fields):
    return api.browser.post(path, fields).context["form"].problems


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"after": "99"}, "After jobs succeed: There is no job 99; the Jobs page lists them."),
        ({"after_any": "x"}, "After jobs end: Must be a whole number, not 'x'."),
        (
            {"kind": "file", "file": "command: 'true'\ncode: ."},
            "pick the folder to send, with “Pick a folder…”",
        ),
        ({"code": "unsent"}, "Code folder: Is not uploaded yet"),
        ({"code": f"upload:{'0' * 64}"}, "has expired; pick the folder"),
        (
            {"environment": "requirements.txt"},
            "Code folder: Is needed to bring requirements.txt to the nodes; pick a",
        ),
        ({"vram": "900GiB"}, "tick “Queue it even if no node could fit it today”"),
        ({"gpu_types": "h100"}, "set “GPUs” to 1 or more"),
        ({"sweep": "resources.gpus = 1, 9"}, "Queue it even if"),
        ({"sweep": "lr = 1, 2"}, "Sweep: “lr” is used nowhere; write {lr} in “Command”"),
        ({"secrets": "KEY"}, "on your account's page"),
        ({"secrets": "a/b"}, "Secrets: Must be the name of a variable"),
        ({"datasets": "scans"}, "under Lab, Data sets"),
        (FINE_TUNE | {"dataset": "rows.jsonl"}, "upload it, or give an absolute path"),
        (FINE_TUNE | {"uploads": "[1]"}, "The list of uploaded files is damaged"),
        (
            FINE_TUNE
            | {"eval_dataset": "v.csv", "uploads": json.dumps({"eval_dataset": {"v.csv": "unsent"}})},
            "Validation data: v.csv is not uploaded yet",
        ),
    ],
)
def test_the_preview_gives_the_refusal_that_submit_gives(api, fields, words):
    previewed = problems(api, "/submit/preview", COMMAND | fields)
    assert previewed == problems(api, "/submit", COMMAND | fields) and words in " ".join(previewed)
    assert not Job.objects.exists()


def test_a_job_after_one_that_was_cancelled_is_refused_by_the_form_and_foretold_by_rest(api):
    parent = api.submit(start_at="2099-01-01T00:00Z")
    api.post(f"/jobs/{parent}/cancel")
    remedy = "retry that job first, or name it in “After jobs end”"
    said = f"After jobs succeed: Job {parent} was cancelled; {remedy}."
    for path in ("/submit/preview", "/submit"):
        assert problems(api, path, COMMAND | {"after": parent}) == [said]
    preview = api.post("/jobs/preview", {"command": "true", "after": [parent]}).json()
    assert preview["eta"]["start_p50_s"] is None and "cancelled at once" in preview["placement"]["summary"]
    assert send(api, **COMMAND, after_any=f"#{parent}, {parent}")["spec"]["after_any"] == [parent, parent]


def test_the_preview_of_a_form_without_a_command_says_what_is_missing(api):
    assert "Fill in “Command” first" in api.browser.post("/submit/preview", {"kind": "command"}).text
    assert problems(api, "/submit", {"kind": "command"}) == ["Command: Is required; fill it in."]


@pytest.mark.parametrize("typed", ["#x y/z", "-1.5", "9" * 300])
def test_no_field_shows_a_parsers_message_and_each_keeps_its_text(api, typed):
    for name, field in SubmitForm.base_fields.items():
        if field.widget.template_name.endswith(("text.html", "textarea.html")) and name != "file":
            base = (
                FINE_TUNE
                if name in (*FINE_TUNE, "columns", "rank", "lr", "seed", "split", "steps")
                else COMMAND
            )
            said = " ".join(problems(api, "/submit/preview", base | {name: typed}))
            assert not re.search(RAW, said), name
    assert typed in html.unescape(api.browser.post("/submit", COMMAND | {"vram": typed}).text)


def test_a_link_fills_in_a_booking_but_no_command(api):
    page = api.page("/submit?tab=hold&start_at=2099-01-31T18:00+01:00&node=birch&gpus=1&command=evil")
    assert 'value="2099-01-31T18:00:00+01:00"' in page and "evil" not in page
    fields = clone(api, "tab=hold&node=birch&gpus=1")
    assert (fields["kind"], fields["node"], fields["gpus"]) == ("hold", "birch", "1")
    assert "is not a date and time" in api.page("/submit?start_at=soon")


def test_a_clone_fills_every_tab_and_names_what_only_the_file_holds(api):
    job = api.submit(
        ["python", "a b.py"], resources={"vram": "8GiB"}, grace="5s", start_at="2001-01-01T00:00Z"
    )
    fields = clone(api, f"job={job}")
    assert (fields["kind"], fields["command"], fields["vram"]) == ("file", "python 'a b.py'", "8GiB")
    assert "start_at" not in fields and "start_at" not in fields["file"]
    assert "can't hold the original's grace." in api.page(f"/submit?job={job}")
    fields = clone(api, f"job={api.submit(resources={'vram': '8GiB'})}")
    assert send(api, **fields | {"kind": "file"})["spec"]["resources"]["vram"] == "8GiB"


def test_the_fields_of_other_tabs_are_no_part_of_a_hold(api):
    job = send(api, kind="hold", command="rm -r x", retries="3", nodes="2", code="unsent")
    assert job["spec"].keys() == {"kind", "resources", "time_limit"}
