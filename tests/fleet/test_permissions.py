"""Every row of the files in permissions/, tried as everyone."""

import hashlib
import re
from pathlib import Path

import pytest
from asgiref.sync import async_to_sync
from asgiref.testing import ApplicationCommunicator
from django.conf import settings
from django.contrib import admin
from django.db import transaction
from django.test import Client
from django.urls import URLResolver, get_resolver

from fleet import asgi
from fleet.accounts.models import User
from fleet.api.root import api as routes
from fleet.inventory.models import Node
from fleet.services.models import Address
from gpufleet import wire
from tests.fleet.standins import card, plan
from tests.fleet.test_examples import send_examples
from tests.fleet.test_sharing import job_file, succeed
from tests.support.archives import tar_of
from tests.support.inbox import inbox

ROWS = [
    (*line.split(maxsplit=3), "{}")[:4]
    for table in sorted(Path(__file__).with_name("permissions").iterdir())
    for line in table.read_text().splitlines()
    if line and not line.startswith("#")
]
PRIVATE, SECRET = "private-words", "the value of a secret"


def shape(path):
    return re.sub(r"<[^>]+>|\{[^}]+\}", "*", path.partition("?")[0])


def every_route():
    for prefix, router in routes._routers:
        for path, view in router.path_operations.items():
            yield from (f"{one.methods[0]} {shape(f'/api/v1{prefix}{path}')}" for one in view.operations)
    yield from (f"{'SOCKET' if kind == 'websocket' else 'POLL'} {path}" for kind, path in asgi.OUTSIDE_DJANGO)
    yield "GET /api/v1/openapi.json"


def every_page(patterns, prefix="/"):
    for one in patterns:
        path = prefix + str(one.pattern)
        if isinstance(one, URLResolver) and not one.namespace:
            yield from every_page(one.url_patterns, path)
        elif not path.startswith("/api/"):
            yield shape(path)


def test_every_route_page_and_socket_has_a_row():
    of_the_api = {f"{method} {shape(path)}" for _, method, path, _ in ROWS if re.match("/api/|/live", path)}
    pages = {shape(path) for _, _, path, _ in ROWS if re.match("/(?!api/|live)", path)}
    assert set(every_route()) == of_the_api
    assert set(every_page(get_resolver().url_patterns)) == pages


@pytest.fixture
def world(api, host, person, monkeypatch):
    """Everyone's headers, and what fills the places in a path."""
    # A socket closes its database connection, which would end the test's transaction.
    monkeypatch.setattr("channels.db.close_old_connections", lambda: None)
    people = {letter: person(f"person-{letter}-{n}") for n, letter in enumerate("vxmlo")} | {"A": api}
    User.objects.filter(pk=people["v"].user.pk).update(read_only=True)
    for project, members in {
        "vision": {"m": "member", "l": "admin", "o": "member"},
        "speech": {"x": "admin"},
    }.items():
        api.put(f"/projects/{project}")
        for letter, role in members.items():
            api.put(f"/projects/{project}/members/{people[letter].user}", role=role)
    node, other, owner = host("vision", [card()]), host("cedar"), people["o"]
    Node.objects.create(name="idle")
    owner.put("/secrets/vision", value=SECRET)
    api.put("/secrets/vision", value=SECRET, project="vision")
    api.put("/datasets/vision", paths={"*": "/data"})
    here = {"project": "vision", "resources": {"node": "vision"}}
    code = owner.upload(tar_of({"a.py": PRIVATE}))
    trained = owner.submit(None, **job_file({"dataset": f"/{PRIVATE}"}, **here))
    failed, job = (owner.submit(f"echo {PRIVATE}", code=code, secrets=["vision"], **here) for _ in range(2))
    hold = owner.submit(None, kind="hold", **here)
    service, shared = (
        owner.submit(f"echo {PRIVATE}", kind="service", service={"share": share}, **here)
        for share in ("owner", "project")
    )
    node.start()
    send_examples(node, trained, PRIVATE)
    succeed(node, trained, data_remarks=[PRIVATE])
    node.end(
        failed,
        "exit_code",
        detail=PRIVATE,
        log=PRIVATE.encode(),
        kept={"files": 1, "size_bytes": 1, "for_s": 86400},
    )
    node.report(job, log=PRIVATE.encode(), metrics=b'{"%s": 1}\n' % PRIVATE.encode())
    node.put(job, "result", PRIVATE.encode())
    sweep = owner.post(
        "/sweeps", {"command": "echo {n}", "sweep": {"n": [PRIVATE]}, "after": [job], **here}
    ).json()
    adapter = owner.job(trained)["adapter_id"]
    owner.post("/model-servers", {"adapters": [adapter]})
    plan()
    api.send("PATCH", "/nodes/vision", {"owner": "root"})
    places = {
        "job_id": job,
        "trained_id": trained,
        "failed_id": failed,
        "hold_id": hold,
        "queued_id": sweep["job_ids"][0],
        "sweep_id": sweep["id"],
        "adapter_id": adapter,
        "model": f"adapter-{adapter}",
        "service_id": service,
        "service_port": Address.objects.get(job=service).port,
        "shared_port": Address.objects.get(job=shared).port,
        "launch_id": node.launches[job],
        "name": "vision",
        "stray": api.put("/projects/stray")["name"],
        "idle_node": "idle",
        "username": people["m"].user,
        "token_id": owner.user.tokens.get().pk,
        "secret": "x",
        "wheel": "pip",
        "path": "result",
        "area": "output",
        "draft": "draft-" + "0" * 12,
        "sha256": code.partition(":")[2],
        "whole": f"sha256={hashlib.sha256(b'{}').hexdigest()}&size=2",
    }
    everyone = {"a": {}, "j": {"Authorization": f"Bearer {api.post('/join-tokens').json()['token']}"}}
    for letter, one in {"n": node, "N": other}.items():
        everyone[letter] = {"Authorization": f"Bearer {one.credential}", wire.MACHINE_HEADER: one.machine}
    for letter, one in people.items():
        cookie = f"{settings.SESSION_COOKIE_NAME}={one.browser.cookies[settings.SESSION_COOKIE_NAME].value}"
        everyone[letter] = {"Authorization": one.client.defaults["HTTP_AUTHORIZATION"], "Cookie": cookie}
    with inbox() as hook:
        api.put("/destinations/vision", url=hook.url)
        yield everyone, places


@async_to_sync
async def outside_django(method, path, headers):
    listed = {"Host": "testserver", "Origin": "http://testserver", **headers}
    scope = {"type": "websocket" if method == "SOCKET" else "http", "path": path, "query_string": b"wait=0"}
    scope["headers"] = [(name.lower().encode(), value.encode()) for name, value in listed.items()]
    line = ApplicationCommunicator(asgi.application, scope)
    await line.send_input({"type": f"{scope['type']}.{'connect' if method == 'SOCKET' else 'request'}"})
    first = await line.receive_output(30)
    line.stop()
    return first.get("status") or (200 if first["type"] == "websocket.accept" else 403)


def answer_to(method, path, body, headers):
    """The status, with a redirect to the login as 401; and the text. Whatever it changed is undone."""
    if method == "ADDRESS":
        own = {"Host": f"testserver:{path}", "Origin": f"http://testserver:{path}", **headers}
        [status] = {outside_django(kind, "/", own) for kind in ("SOCKET", "POLL")}
        return 200 if status == 503 else status, ""  # Whoever is let in hears that it is still starting.
    if method in ("SOCKET", "POLL"):
        return outside_django(method, path, headers), ""
    with transaction.atomic():
        answer = Client().generic(method, path, body * (method != "GET"), "application/json", headers=headers)
        text = b"".join(answer).decode(errors="replace")
        transaction.set_rollback(True)
    return 401 if "login/?next=" in answer.get("Location", "").replace(
        "login?", "login/?"
    ) else answer.status_code, text


def filled(body, places):
    return re.sub(r"\{(\w+)\}", lambda name: str(places.get(name[1], name[0])), body)


def test_each_row_lets_in_those_it_names_and_nobody_else(world):
    (everyone, places), wrong = world, []
    for allowed, method, pattern, body in ROWS:
        path = re.sub(r"<\w+:(\w+)>", r"{\1}", pattern).format(**places)
        for who, headers in everyone.items():
            status, text = answer_to(method, path, filled(body, places), headers)
            if not (status < 400 if who in allowed else status in (401, 403, 404)):
                wrong.append(f"{method} {pattern} as {who}: {status} {text[:200]}")
            for word, readers in ((PRIVATE, "mloAn"), (SECRET, "n")):
                if word in text and who not in readers:
                    wrong.append(f"{method} {pattern} showed {who}: {text.partition(word)[0][-80:]}{word}")
    assert not wrong, "\n".join(wrong)


def test_every_page_of_the_admin_is_for_admins(world):
    everyone, _ = world
    paths = [f"/admin/{model._meta.app_label}/{model._meta.model_name}/" for model in admin.site._registry]
    for path in [*paths, "/admin/inventory/node/import"]:
        answers = {who: answer_to("GET", path, "", headers) for who, headers in everyone.items()}
        assert {who for who, (status, _) in answers.items() if status != 401} == {"A"}, path
        assert answers["A"][0] == 200 and SECRET not in answers["A"][1]
