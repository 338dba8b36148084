"""What the control plane allows and refuses for shells, services and served adapters."""

import asyncio
from uuid import uuid4

import pytest
from asgiref.sync import async_to_sync
from asgiref.testing import ApplicationCommunicator
from django.test import Client

from fleet import asgi
from fleet.inventory.models import Node
from fleet.jobs.models import Job
from fleet.messaging import publisher
from fleet.tunnel import access, meeting
from gpufleet import wire
from gpufleet.tunnel.messages import TICKET_HEADER, Request
from gpufleet.tunnel.stream import TunnelError
from tests.fleet.standins import card, plan
from tests.fleet.test_sharing import job_file, succeed

READY = [{"key": wire.READY_NOTICE, "text": "Ready."}]


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ({"kind": "service"}, "command: is required"),
        ({"kind": "service", "command": "x", "env": {"PORT": 80}}, "env.PORT: is chosen by the node"),
        ({"kind": "service", "command": "x", "service": {"ready_path": "health"}}, "such as /health"),
        ({"kind": "service", "command": "x", "ready_path": "/"}, "it belongs under service"),
        ({"kind": "shell", "resources": {"nodes": 2}}, "must be 1 for kind shell"),
        ({"kind": "shell", "idle_limit": "30d"}, "idle_limit: may be"),
        ({"kind": "notebook", "command": "x"}, "command: can't be used with kind notebook"),
        ({"command": "x", "idle_limit": "1h"}, "idle_limit: can't be used with kind command"),
        ({"command": "x", "service": {}}, "service: can't be used with kind command"),
        ({"kind": "tensorboard", "tensorboard": {"jobs": [1]}}, "no job 1 that you may read"),
        ({"kind": "model_server", "model_server": {"base_model": "m", "adapters": [9]}}, "no adapter 9"),
    ],
)
def test_a_setting_that_would_not_take_effect_is_refused_by_name(api, host, person, job, said):
    host()
    api.submit()
    assert said in person("ann").post("/jobs", job).json()["detail"]


def test_an_older_worker_gets_no_session_and_says_so_when_its_job_is_entered(api, host):
    node = host()
    del node.facts["opens_tunnels"]
    job = api.submit()
    node.start()
    assert "opens terminals and ports" in api.post("/jobs", {"kind": "shell"}).json()["detail"]
    assert "is too old for this" in api.get(f"/jobs/{job}/live-files").json()["detail"]


def test_a_hold_gives_no_way_into_a_host_that_takes_only_admins_jobs(host, person):
    node = host(cards=[card()], isolates=False)
    hold = person("ann").submit(None, kind="hold")
    assert node.start() == [hold]
    with pytest.raises(TunnelError, match="runs nothing"):
        access.running_launch(Job.objects.get(pk=hold))


def test_a_ticket_works_once_and_only_for_its_own_node(host, monkeypatch):
    monkeypatch.setattr("channels.db.close_old_connections", lambda: None)
    birch, cedar, tickets = host("birch"), host("cedar"), asyncio.Queue()
    monkeypatch.setattr(publisher, "ask_to_dial", lambda _, ticket: tickets.put_nowait(ticket))
    monkeypatch.setattr(meeting, "WAITS_S", (600,))

    async def told(node, ticket):
        sent = {
            "authorization": f"Bearer {node.credential}",
            wire.MACHINE_HEADER: node.machine,
            TICKET_HEADER: ticket,
        }
        headers = [(name.lower().encode(), value.encode()) for name, value in sent.items()]
        scope = {"type": "websocket", "path": "/api/v1/worker/tunnel", "headers": headers}
        socket = ApplicationCommunicator(asgi.application, scope)
        await socket.send_input({"type": "websocket.connect"})
        await socket.receive_output(60)
        answer = await socket.receive_output(60)
        socket.stop()
        return answer["type"] == "websocket.send"

    @async_to_sync
    async def dials(node_id):
        waiting = asyncio.create_task(meeting.dial(node_id, Request(launch=uuid4(), target="exec")))
        ticket = await tickets.get()
        answers = [
            await told(*one) for one in ((cedar, ticket), (birch, ticket + "x"), *[(birch, ticket)] * 2)
        ]
        await waiting
        return answers

    assert dials(Node.objects.get(name="birch").pk) == [False, False, True, False]


def test_a_tensorboards_token_reads_only_its_jobs_events_and_only_while_it_runs(api, host):
    node, shown, other = host(), api.submit(), api.submit()
    board = api.submit(None, kind="tensorboard", tensorboard={"jobs": [shown]})
    node.start()
    for path in ("events.out.tfevents.1", "model"):
        node.put(shown, path, b"x")
    assert "GPUFLEET_TOKEN" not in node.orders[shown]["secrets"]
    job = Client(headers={"Authorization": f"Bearer {node.orders[board]['secrets']['GPUFLEET_TOKEN']}"})
    allowed = [f"/jobs/{shown}", f"/jobs/{shown}/metrics", f"/jobs/{shown}/artifacts/events.out.tfevents.1"]
    others = [f"/jobs/{other}", f"/jobs/{shown}/logs", f"/jobs/{shown}/artifacts/model", "/me", "/tokens"]
    assert [job.get(f"/api/v1{path}").status_code for path in allowed + others] == [200] * 3 + [401] * 5
    assert job.delete(f"/api/v1/jobs/{shown}/artifacts").status_code == 401
    node.end(board)
    assert job.get(f"/api/v1/jobs/{shown}").status_code == 401


def test_a_port_goes_to_another_service_as_late_as_can_be_and_never_while_in_use(api, host, settings):
    settings.SERVICE_PORTS, node = [18400, 18401], host()

    def port_of_a_new_one():
        job = api.submit("serve", kind="service")
        node.start()
        node.report(job, notices=READY)
        service = api.job(job)["service"]
        assert service["ready"]
        return job, service["url"] and int(service["url"].rstrip("/").rpartition(":")[2])

    first, port = port_of_a_new_one()
    node.end(first)
    assert [port, port_of_a_new_one()[1], port_of_a_new_one()[1]] == [18400, 18401, 18400]
    last, port = port_of_a_new_one()
    assert port is None and any("It has no address" in text for text in api.events(last))


@pytest.fixture
def trained(api, host):
    """A node, and a function that trains an adapter there."""
    node = host(cards=[card()])

    def train(**settings):
        job = api.submit(None, **job_file(settings) | {"resources": None})
        node.answer(weights_mb=2000, adapter_mb=30, activations_mb=100, cache_mb_per_token=0.125)
        node.start()
        succeed(node, job)
        for launch in [
            key for key in node.launches if isinstance(key, str) and node.launches[key] in node.wanted
        ]:
            node.end(launch)
        return api.job(job)["adapter_id"]

    return node, train


def serve(api, *adapters, **options):
    answer = api.post("/model-servers", {"adapters": adapters, **options}).json()
    plan()
    return [job["id"] for job in answer["items"]] if "items" in answer else answer["detail"]


def models(api):
    return [one["id"] for one in api.client.get("/openai/v1/models").json()["data"]]


def test_adapters_of_one_base_join_one_server_which_is_sized_for_its_requests(api, trained):
    node, train = trained
    first, second, foreign = train(), train(rank=4), train(base_model="other/model")
    [server] = serve(api, first, max_length=1000, max_batch=4)
    node.start()
    # The weights, the runtime, 16 adapters, and twice the cache of four requests; with a tenth on top.
    assert node.orders[server]["cards"][0]["vram_mb"] == pytest.approx(1.1 * (2000 + 900 + 160 + 1000), abs=1)
    assert "with other settings" in serve(api, second, max_length=2000)
    joined, another = serve(api, second, foreign)
    assert joined == server != another
    job = Client(headers={"Authorization": f"Bearer {node.orders[server]['secrets']['GPUFLEET_TOKEN']}"})
    assert [job.get(f"/api/v1/adapters/{one}/download").status_code for one in (second, foreign)] == [
        200,
        401,
    ]

    api.post(f"/adapters/{foreign}/unserve")
    assert api.job(another)["state"] == "cancelled" or api.job(another)["cancel_requested"]
    assert models(api) == [
        f"adapter-{first}",
        f"adapter-{second}",
        api.job(server)["spec"]["model_server"]["base_model"],
    ]
    api.post(f"/jobs/{server}/cancel")
    assert models(api) == []


def test_a_tag_on_two_adapters_and_a_request_with_no_model_are_refused_in_openais_words(api, person, trained):
    adapters = [trained[1](), trained[1](rank=4)]
    serve(api, *adapters)
    for adapter in adapters:
        api.put(f"/adapters/{adapter}/tags", tags=["best"])

    def problem(asker, body):
        answer = asker.client.post("/openai/v1/chat/completions", body, "application/json")
        return answer.status_code, answer.json()["error"]["message"]

    both = " or ".join(sorted(f"adapter-{one}" for one in adapters))
    assert problem(api, {"model": "best"}) == (400, f"best may mean {both}. Name one, or move the tag.")
    api.put(f"/adapters/{adapters[0]}/tags", tags=["adapter-999"])
    assert problem(api, {"model": "adapter-999"})[0] == 404
    assert [problem(api, body)[0] for body in ("[]", "{", {"model": 1})] == [400] * 3
    assert problem(ann := person("ann"), {"model": f"adapter-{adapters[0]}"})[0] == 404 and models(ann) == []


def test_a_session_neither_teaches_run_times_nor_is_quoted_by_them(api, host):
    node, shell = host(), api.submit(None, kind="shell")
    node.start()
    node.end(shell, "released", took_s=5)
    short = api.submit("short")
    assert api.job(short)["eta"]["finish_p50_s"] is None
    node.start()
    node.end(short, took_s=5)
    assert api.job(api.submit(None, kind="notebook"))["eta"]["finish_p50_s"] > 3000
