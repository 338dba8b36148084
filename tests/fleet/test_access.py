import re
from datetime import timedelta

import pytest
from django.apps import apps
from django.contrib import admin
from django.core.management import call_command
from django.test import Client
from django.urls import reverse
from django.utils import timezone

from fleet.accounts import tokens
from fleet.accounts.models import Token
from fleet.api import api as routes
from fleet.inventory.models import JoinToken, Node
from tests.fleet.standins import card

_SAMPLES = {"launch_id": "0" * 32, "area": "output"}


def every_route():
    for prefix, router in routes._routers:
        for path, view in router.path_operations.items():
            filled = re.sub(r"\{(?:path:)?(\w+)\}", lambda match: _SAMPLES.get(match[1], "1"), path)
            for operation in view.operations:
                yield operation.methods[0], f"/api/v1{prefix}{filled}"


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_without_a_valid_token_every_data_route_answers_401(headers):
    body = '{"protocol": 1, "name": "x", "credential": "%s"}' % ("c" * 40)
    answers = {
        (method, path): Client(headers=headers).generic(method, path, body, "application/json").status_code
        for method, path in every_route()
    }
    assert len(answers) > 30
    assert {route: status for route, status in answers.items() if status != 401} == {}


def test_health_and_the_openapi_document_need_no_token(client):
    assert client.get("/healthz").status_code == 200
    paths = client.get("/api/v1/openapi.json").json()["paths"]
    assert {"/api/v1/jobs", "/api/v1/nodes/import", "/api/v1/adapters/{adapter_id}/download"} <= set(paths)


@pytest.mark.parametrize("path", ["/", "/jobs", "/jobs/1", "/submit", "/nodes/x/history", "/timeline"])
def test_an_anonymous_page_redirects_to_the_login(client, path):
    assert client.get(path).url.startswith("/login")


def test_secrets_are_stored_as_hashes_only(api, host):
    secret, joining, node = tokens.issue_token(api.user, "t"), api.post("/join-tokens").json(), host()
    stored = str([list(model.objects.values()) for model in (Token, JoinToken, Node)])
    assert not any(one in stored for one in (secret, joining["token"], node.credential))


def test_a_login_link_works_once_and_is_no_api_token(api):
    link = tokens.issue_login_link(api.user)
    bearer = {"Authorization": f"Bearer {link.rpartition('/')[2]}"}
    assert Client(headers=bearer).get("/api/v1/me").status_code == 401
    assert Client().get(link, follow=True).redirect_chain == [("/", 302)]
    assert b"was used or has expired" in Client().get(link, follow=True).content


def test_an_expired_token_stops_working(api):
    Token.objects.update(expires_at=timezone.now() - timedelta(seconds=1))
    assert api.get("/me").status_code == 401


def test_another_site_cant_use_the_login_cookie_to_submit(api, host):
    host()
    job = {"command": "true"}
    assert api.browser.post("/api/v1/jobs", job, "application/json").status_code == 401
    ours = {"X-Requested-With": "gpufleet"}
    assert api.browser.post("/api/v1/jobs", job, "application/json", headers=ours).status_code == 201


def test_a_person_sees_the_queue_but_not_anothers_command_log_or_files(host, person):
    host()
    ann, bob = person("ann"), person("bob")
    job = ann.submit("train --key hunter2", env={"KEY": "hunter2"})
    assert "hunter2" not in str(bob.job(job)) + bob.page(f"/jobs/{job}") + bob.page("/")
    for route in ("logs", "metrics", "artifacts", "events"):
        assert bob.get(f"/jobs/{job}/{route}").status_code == 403
    assert bob.post(f"/jobs/{job}/cancel").status_code == 403
    assert ann.post(f"/jobs/{job}/cancel").json()["state"] == "cancelled"


def test_only_an_admin_manages_nodes(host, person):
    host()
    ann = person("ann")
    for path in ("/join-tokens", "/nodes/import", "/nodes/birch/revoke", "/nodes/birch/retire"):
        assert ann.post(path).status_code == 403
    assert ann.post("/nodes/birch/cordon", {"reason": "mine"}).status_code == 403


def test_a_node_that_runs_jobs_as_itself_takes_only_admins_jobs_until_it_trusts_everyone(api, host, person):
    host(isolates=False)
    waiting = person("ann").submit()
    assert api.job(waiting)["state"] == "queued"
    assert "admin" in api.job(waiting)["placement"]["summary"]
    Node.objects.update(trust_everyone=True)
    api.submit()
    assert api.job(waiting)["state"] == "running"


def test_a_nodes_credential_reaches_only_its_own_launches(api, host):
    birch, cedar = host(), host("cedar")
    job = api.submit(resources={"node": "birch"})
    birch.start()
    assert cedar.call(f"/launches/{birch.launches[job]}/claim", {"nonce": "one folder"}).status_code == 404
    cedar.end(job, launch=birch.launches[job])
    assert api.job(job)["state"] == "running"
    assert (
        Client(headers={"Authorization": f"Bearer {birch.credential}"}).get("/api/v1/jobs").status_code == 401
    )


def test_every_model_has_a_working_admin_page(api, host):
    node = host(cards=[card()])
    job = api.submit(resources={"gpus": 1})
    node.start()
    node.put(job, "result.txt", b"1")
    node.end(job)
    ours = {model for model in apps.get_models() if model.__module__.startswith("fleet.")}
    assert {model.__name__ for model in ours - set(admin.site._registry)} == {"Sample"}
    for model in admin.site._registry:
        name = f"admin:{model._meta.app_label}_{model._meta.model_name}"
        api.page(reverse(f"{name}_changelist"))
        if row := model.objects.first():
            api.page(reverse(f"{name}_change", args=[row.pk]))


def test_the_migrations_match_the_models(capsys):
    call_command("makemigrations", "--check", "--dry-run")
    assert "No changes" in capsys.readouterr().out
