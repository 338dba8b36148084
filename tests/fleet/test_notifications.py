import pytest
from django.utils import timezone

from fleet.notifications import outbox
from fleet.notifications.models import Destination, Message
from tests.fleet.test_steering import sweep_of
from tests.support.inbox import inbox


@pytest.fixture
def hook(api, settings):
    settings.PUBLIC_URL = "https://lab.example"
    with inbox() as server:
        api.put("/destinations/chat", url=f"{server.url}/hunter2/{{username}}")
        api.put("/me/notifications", notify=["chat"])
        yield server


def titles(hook):
    outbox.run_once()
    return [message["title"] for message in hook.messages]


def test_an_ending_is_told_once_to_those_who_asked(api, host, person, hook):
    node = host()
    told, quiet, others = api.submit(name="fit"), api.submit(notify=[]), person("ann").submit()
    node.start()
    for job in (told, quiet, others):
        node.end(job, "exit_code", detail="It broke.")
    assert titles(hook) == titles(hook) == [f"Job {told} failed: fit"]
    assert hook.messages[0]["message"].split() == ["It", "broke.", f"https://lab.example/jobs/{told}"]
    assert hook.messages[0]["path"] == "/hunter2/root"
    assert "hunter2" not in str(list(Destination.objects.values())) + api.page("/destinations")


def test_a_sweep_is_told_of_as_one(api, host, hook):
    node = host()
    sweep, jobs = sweep_of(api, 4, name="search")
    api.post(f"/jobs/{jobs.pop()}/cancel")
    node.start()
    for loss, job in enumerate(reversed(jobs)):
        assert titles(hook) == []
        node.end(job, metrics=b'{"loss": %d}\n' % loss)
    assert titles(hook) == [f"Sweep {sweep} succeeded: search"]
    assert "Best by loss: n=2" in hook.messages[0]["message"]


def test_a_service_that_is_down_is_tried_again_and_the_job_says_so(api, host, hook):
    node, hook.status = host(), 503
    job = api.submit()
    node.start()
    node.end(job)
    assert titles(hook) == []
    assert "A notification to chat failed" in api.events(job)[-1]
    hook.status = 200
    Message.objects.update(due_at=timezone.now())
    assert len(titles(hook)) == 1


def test_only_what_apprise_knows_is_allowed(api):
    assert "Apprise" in api.send("PUT", "/destinations/x", {"url": "nonsense"}).json()["detail"]


def test_choosing_no_event_stops_all_messages_but_those_that_a_job_asks_for(api, host, hook):
    node = host()
    assert api.put("/me/notifications", notify=["chat"], notify_on=[])["notify_on"] == []
    jobs = (
        api.submit(),
        api.submit(None, kind="hold", resources={"gpus": 0}),
        api.submit(name="x", notify=["chat"]),
    )
    node.start()
    for job in jobs:
        node.end(job)
    assert titles(hook) == [f"Job {jobs[-1]} succeeded: x"]
    assert api.put("/me/notifications", notify=["chat"])["notify_on"] == ["succeeded", "failed"]
