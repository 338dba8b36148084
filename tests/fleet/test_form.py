"""The submit form's fine-tunes and clones. What needs a browser is in tests/e2e."""

import json

import pytest

from fleet.dashboard.forms import SubmitForm
from gpufleet.adapter_spec import AdapterSpec
from tests.fleet.standins import card
from tests.fleet.test_adapter_files import TEMPLATE, rows
from tests.fleet.test_sharing import job_file

FINE_TUNE = {"kind": "adapter", "base_model": "lab/base", "dataset": "/data"}


@pytest.fixture(autouse=True)
def nodes(host):
    return host("birch", [card()]), host("cedar")


def send(api, **fields):
    answer = api.browser.post("/submit", fields)
    assert answer.status_code == 302, answer.context["form"].errors
    return api.get(answer.url).json()


def clone(api, query):
    form = api.browser.get(f"/submit?{query}").context["form"]
    return {field.name: field.value() for field in form if field.value()}


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({}, None),
        ({"node": "birch"}, None),
        ({"cpus": "2"}, None),
        ({"ram": "8GiB"}, None),
        ({"gpu_types": "rtx-4090"}, None),
        ({"node": "cedar"}, "It trains on the CPU, as no node that it may run on has a card."),
        ({"gpus": "0"}, "It trains on the CPU, as GPUs is 0."),
    ],
)
def test_the_form_keeps_the_card_or_says_that_it_trains_on_the_cpu(api, fields, warning):
    preview, job = (
        api.browser.post("/submit/preview", FINE_TUNE | fields).text,
        send(api, **FINE_TUNE | fields),
    )
    assert job["on_cpu"] == bool(warning) == ("trains on the CPU" in api.page(f"/jobs/{job['id']}"))
    assert preview.count("trains on the CPU") == bool(warning) and (warning or "") in preview


def test_a_job_file_with_only_cpus_is_told_that_it_gets_no_card(api):
    job = job_file(resources={"cpus": 2})
    said = "It trains on the CPU, as its resources ask for no card. For a card, add gpus: 1 or vram: auto."
    assert api.post("/jobs/preview", job).json()["notes"][0] == said
    assert said in api.events(api.submit(None, **job))


def test_every_adapter_field_is_on_the_page(api):
    page = api.page("/submit")
    assert all(f'name="{name}"' in page for name in SubmitForm.base_fields)
    assert set(AdapterSpec.model_fields) - set(SubmitForm.base_fields) == {
        *("weight_decay", "max_grad_norm", "checkpoint_every", "share_base", "schedule")
    }


@pytest.mark.parametrize(
    "typed", ["question=Frage, answer = Die Antwort", "{question: Frage, answer: Die Antwort}"]
)
def test_columns_are_taken_as_typed_or_as_an_error_quotes_them(api, typed):
    columns = send(api, **FINE_TUNE, columns=typed)["spec"]["adapter"]["columns"]
    assert columns == {"question": "Frage", "answer": "Die Antwort"}


def test_an_error_names_the_forms_own_fields(api):
    ref = api.upload(b"questoin,answer\na,b\n")
    page = api.browser.post("/submit", FINE_TUNE | {"dataset": ref}).text
    assert "map yours with “Columns”" in page and "set “Format” to text" in page


def test_epochs_are_not_silently_overridden_by_steps(api):
    assert (
        "Would override the epochs" in api.browser.post("/submit", FINE_TUNE | {"epochs": 2, "steps": 9}).text
    )


def test_a_clone_of_a_fine_tune_shows_its_files_by_name_and_sends_the_same_job(api):
    names = {api.upload(rows(name)): name for name in ("a.jsonl", "b.jsonl")}
    first, second = names
    names[template := api.upload(TEMPLATE)] = "tools.jinja"
    settings = {"dataset": [first, "/more"], "eval_dataset": second, "chat_template": template}
    settings |= {"lr": 1e-5, "keep": "best", "use_rslora": True, "modules_to_save": ["norm", "lm_head"]}
    more = {"resources": {"cpus": 2}, "env": {"A": "b, c"}, "time_limit": "2h"}
    job = api.job(api.submit(None, **job_file(settings, file_names=names, **more)))
    fields = clone(api, f"job={job['id']}")
    assert (fields["kind"], fields["dataset"], fields["gpus"]) == ("adapter", "a.jsonl\n/more", "0")
    again = send(api, **fields)
    assert again["on_cpu"] and again["spec"] | {"resources": None} == job["spec"] | {"resources": None}
    assert "tools.jinja" in api.page(f"/jobs/{again['id']}")


def test_a_sweep_over_uploads_is_typed_shown_and_cloned_by_their_names(api):
    refs = {name: api.upload(rows(name)) for name in ("a.jsonl", "b.jsonl")}
    typed = {"sweep": "dataset = a.jsonl, b.jsonl", "dataset": "", "uploads": json.dumps({"dataset": refs})}
    board = send(api, **FINE_TUNE | typed)["leaderboard"]
    assert [one["name"] for one in board] == ["base dataset=a.jsonl", "base dataset=b.jsonl"]
    assert api.job(board[1]["job_id"])["spec"]["adapter"]["dataset"] == refs["b.jsonl"]
    assert clone(api, f"sweep={api.job(board[0]['job_id'])['sweep_id']}")["sweep"] == typed["sweep"]


@pytest.mark.parametrize(
    ("job", "kind"),
    [
        ({"command": "python a.py", "resources": {"vram": "8GiB"}, "priority": 0}, "command"),
        ({"kind": "hold"}, "hold"),
        (job_file(sweep={"lr": [1e-4, 1e-3], "rank": [8]}, early_stopping=True), "adapter"),
        ({"command": ["python", "a b.py"]}, "file"),
        ({"command": "true", "grace": "5s"}, "file"),
        (job_file({"weight_decay": 0}), "file"),
        (job_file(sweep=[{"lr": 1e-4}, {"rank": 8}]), "file"),
    ],
)
def test_a_clone_is_a_job_file_only_if_the_fields_cant_hold_it(api, job, kind):
    what = "sweep" if "sweep" in job else "job"
    query = f"{what}={api.post(f'/{what}s', job).json()['id']}"
    assert clone(api, query)["kind"] == kind
    assert clone(api, f"{query}&kind=file")["kind"] == "file"
