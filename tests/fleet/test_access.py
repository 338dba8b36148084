from datetime import timedelta

from django.apps import apps
from django.contrib import admin
from django.core.management import call_command
from django.test import Client
from django.urls import reverse
from django.utils import timezone

from fleet.accounts import tokens
from fleet.accounts.models import Token
from fleet.inventory import invalidation
from fleet.inventory.models import JoinToken, Node
from tests.fleet.standins import card


def test_a_wrong_token_gets_a_401_that_says_where_to_make_one():
    answer = Client(headers={"Authorization": "Bearer wrong"}).get("/api/v1/jobs")
    assert answer.status_code == 401 and "/account" in answer.json()["detail"]


def test_health_and_the_openapi_document_need_no_token(client):
    assert client.get("/healthz").status_code == 200
    paths = client.get("/api/v1/openapi.json").json()["paths"]
    assert {"/api/v1/jobs", "/api/v1/nodes/import", "/api/v1/adapters/{adapter_id}/download"} <= set(paths)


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


def test_a_node_that_runs_jobs_as_itself_takes_only_admins_jobs_until_it_trusts_everyone(api, host, person):
    host(isolates=False)
    waiting = person("ann").submit()
    assert api.job(waiting)["state"] == "queued"
    assert "admin" in api.job(waiting)["placement"]["summary"]
    Node.objects.update(trust_everyone=True)
    invalidation.touch_all()
    api.submit()
    assert api.job(waiting)["state"] == "running"


def test_a_nodes_report_on_anothers_launch_changes_nothing(api, host):
    birch, cedar = host(), host("cedar")
    job = api.submit(resources={"node": "birch"})
    birch.start()
    cedar.end(job, launch=birch.launches[job], log=b"forged")
    assert (api.job(job)["state"], b"".join(api.get(f"/jobs/{job}/logs"))) == ("running", b"")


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
