"""The forms on an adapter's page, and the list of adapters."""

import re

import pytest

from fleet.jobs.models import Job
from tests.fleet.test_adapters import SOUND, trained  # noqa: F401


@pytest.fixture
def adapter(trained):  # noqa: F811
    return trained(SOUND)["adapter_id"]


@pytest.mark.parametrize("action", ["merge", "continue", "try"])
def test_a_form_or_request_that_is_sent_twice_makes_one_job(api, adapter, action):
    def key():
        return re.search(r'name="key" value="(\w+)"', api.page(f"/adapters/{adapter}"))[1]

    for number, once in enumerate([key(), key()], start=2):
        form = {"action": action, "prompt": "hi", "key": once}
        assert len({api.browser.post(f"/adapters/{adapter}/act", form).url for _ in range(2)}) == 1
        assert Job.objects.count() == number
    body, headers = {"prompt": "hi"} if action == "try" else {}, {"Idempotency-Key": "one"}
    ids = {api.post(f"/adapters/{adapter}/{action}", body, headers=headers).json()["id"] for _ in range(2)}
    assert len(ids) == 1


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ({"action": "continue", "steps": "many", "lr": "3e-5"}, "More steps: must be a whole number"),
        ({"action": "tag", "tags": "best a/b"}, "is not a valid name"),
        ({"action": "try", "prompt": "x" * 20_001}, "Prompt: must have at most 20000"),
    ],
)
def test_a_refused_form_names_its_field_and_keeps_its_text(api, adapter, form, words):
    answer = api.browser.post(f"/adapters/{adapter}/act", form)
    assert answer.status_code == 422 and words in answer.text
    assert all(typed in answer.text for typed in form.values())


def test_a_list_tells_no_match_from_nothing_yet(api, adapter):
    assert "No adapter has the tag “gone”" in api.page("/adapters?tag=gone")
    for path in (
        "/adapters?tag=gone",
        "/adapters?adapters=9",
        "/sweeps?sweeps=9",
        "/jobs?q=gone",
        "/?node=gone",
    ):
        assert not re.search(r"No \w+ yet", api.page(path)), path


def test_a_change_of_tags_is_audited(api, adapter):
    api.put(f"/adapters/{adapter}/tags", tags=["best"])
    assert "tags from none to best" in api.page("/audit")
