"""Every route, page and admin action that changes something writes to the audit trail.

The routes come from the permissions table, which has a row for each. So a new one fails here until it is
audited, or listed with the reason why it is not.
"""

import base64
import contextlib
import inspect
import re
from fnmatch import fnmatch
from urllib.parse import urlencode

import pytest
from axes.models import AccessAttempt
from django.contrib import admin
from django.db import connection, transaction
from django.test import Client, RequestFactory
from django.test.utils import CaptureQueriesContext
from django.urls import resolve, reverse

from fleet.accounts import tokens
from fleet.accounts.models import AuditEntry, Token, User
from fleet.inventory.models import CardSpeed, JoinToken, Node
from fleet.jobs.models import Job, Project
from tests.fleet.admin_forms import shown_in
from tests.fleet.test_permissions import ROWS, filled, shape, world  # noqa: F401 (a fixture)

CHANGES_NOTHING = {
    "POST /submit/preview": "A dry run.",
    "POST /api/v1/jobs/preview": "A dry run.",
    "POST /api/v1/jobs/from-sbatch": "It translates a script.",
    "POST /api/v1/uploads/selection": "It says which files to send.",
}
NOT_AUDITED = {
    "* /api/v1/worker/sync": "A worker's report, every second.",
    "* /api/v1/worker/launches/*": "A worker's reports and files. The job's events have them.",
    "* /api/v1/uploads*": "Bytes that nothing uses until a job, which is audited, names them.",
    "POST /openai/v1/*completions": "A model's answer. Starting its server is audited.",
}
PASSWORD = "a long enough password"
# Requests that do change something, for pages' forms and for routes whose row does not. The last one counts.
# A dict is posted as a form, and a function prepares the database.
MORE = [
    [("POST", "/login", {"username": "root", "password": PASSWORD})],
    [("POST", "/login/{link}", {})],
    [
        (
            "POST",
            "/account",
            {"old_password": PASSWORD, "new_password1": "n3w words", "new_password2": "n3w words"},
        )
    ],
    [("POST", "/submit", {"kind": "command", "command": "true"})],
    [("POST", "/adapters/{adapter_id}/act", {"action": "tag", "tags": "best"})],
    [("POST", "/adapters/{adapter_id}/act", {"action": "merge"})],
    [("POST", "/nodes/{name}/operate", {"action": "cordon", "reason": "dust"})],
    [("POST", "/api/v1/jobs/{queued_id}/pause", "{}"), ("POST", "/api/v1/jobs/{queued_id}/resume", "{}")],
    [("POST", "/nodes", {"action": "cordon", "reason": "dust", "nodes": "cedar"})],
    [
        lambda: Job.objects.exclude(sweep=None).update(state="failed"),
        ("POST", "/api/v1/sweeps/{sweep_id}/retry", "{}"),
    ],
    [
        lambda: Node.objects.update(facts={"takes_upgrades": True}),
        ("POST", "/api/v1/node-actions/upgrade", '{"all": true}'),
    ],
    [
        lambda: Node.objects.update(upgrade_state="waiting"),
        ("POST", "/api/v1/node-actions/cancel-upgrade", '{"all": true}'),
    ],
    [("PUT", "/api/v1/adapters/{adapter_id}/tags", '{"tags": ["best"]}')],
]
# Noting that a token or a login was used.
_BOOKKEEPING = re.compile(r'UPDATE "accounts_token" SET "last_used_at"|.{0,20}"django_session"')


@contextlib.contextmanager
def undone():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def effects_of(act):
    """Whether it wrote to the database, and the audit entries that it added."""
    before = set(AuditEntry.objects.values_list("pk", flat=True))
    with CaptureQueriesContext(connection) as queries:
        act()
        statements = [one["sql"] for one in queries]
    wrote = any(re.match("INSERT|UPDATE|DELETE", sql) and not _BOOKKEEPING.match(sql) for sql in statements)
    return wrote, list(AuditEntry.objects.exclude(pk__in=before).values_list("text", flat=True))


def path_of(pattern, places):
    return re.sub(r"<\w+:(\w+)>", r"{\1}", pattern).format(**places)


def send(method, pattern, body, headers, places):
    kind = "application/x-www-form-urlencoded" if isinstance(body, dict) else "application/json"
    text = urlencode(body) if isinstance(body, dict) else filled(body, places) * (method != "GET")
    Client().generic(method, path_of(pattern, places), text, kind, headers=headers)


def takes_posts(path):
    view = inspect.unwrap(resolve(path.partition("?")[0]).func)
    view_class = getattr(view, "view_class", None)
    return hasattr(view_class, "form_valid") if view_class else "POST" in inspect.getsource(view)


def faults_in(cases, everyone, places):
    """Return what is not audited, and the routes that no case made change anything."""
    faults, may_change, changed = [], set(), set()
    for who, steps in cases:
        method, pattern, _ = steps[-1]
        route = f"{method} {shape(pattern)}"
        if any(fnmatch(route, exempt) for exempt in NOT_AUDITED):
            continue
        if method != "GET":
            may_change.add(route)
        elif not re.match("/(api|admin|openai)", pattern) and takes_posts(path_of(pattern, places)):
            may_change.add(f"POST {shape(pattern)}")
        with undone():
            for step in steps[:-1]:
                step() if callable(step) else send(*step, everyone[who], places)
            wrote, entries = effects_of(lambda: send(*steps[-1], everyone[who], places))  # noqa: B023
        if wrote:
            changed.add(route)
        if wrote and not entries:
            faults.append(f"{route} writes no audit entry")
        faults += [
            f"{route} is audited as raw data: {text}" for text in entries if re.search(r"\{[\"']", text)
        ]
    faults += [f"{route} does change something" for route in changed & CHANGES_NOTHING.keys()]
    untried = may_change - changed - CHANGES_NOTHING.keys()
    return faults + [f"{route} changed nothing: add a request to MORE" for route in sorted(untried)]


def test_every_route_and_page_that_changes_something_is_audited(world, api):  # noqa: F811
    everyone, places = world
    api.user.set_password(PASSWORD)
    api.user.save()
    api.browser.force_login(api.user)
    everyone["A"]["Cookie"] = "; ".join(f"{name}={one.value}" for name, one in api.browser.cookies.items())
    places["link"] = tokens.issue_login_link(api.user).rpartition("/")[2]
    cases = [
        ("o" if "o" in allowed else "A" if "A" in allowed else allowed[0], [(method, pattern, body)])
        for allowed, method, pattern, body in ROWS
        if method not in ("SOCKET", "POLL", "ADDRESS") and allowed != "-"
    ]
    faults = faults_in(cases + [("A", steps) for steps in MORE], everyone, places)
    assert not faults, "\n".join(faults)


def test_a_route_that_stops_being_audited_is_found(api, monkeypatch):
    monkeypatch.setattr("fleet.accounts.audit.record", lambda *_: None)
    everyone = {"A": {"Authorization": api.client.defaults["HTTP_AUTHORIZATION"]}}
    cases = [("A", [("PUT", "/api/v1/me/notifications", "{}")]), ("A", [("POST", "/account", {})])]
    assert faults_in(cases, everyone, {}) == [
        "PUT /api/v1/me/notifications writes no audit entry",
        "POST /account changed nothing: add a request to MORE",
    ]


# By model: what to do in the admin, with what to post, and words that the audit entry must have.
ADMIN = {
    User: {
        "add": ({"username": "cleo", "password1": PASSWORD, "password2": PASSWORD}, "with username cleo"),
        "change": ({"is_active": False, "max_gpus": 2}, "active from yes to no; most cards from none to 2"),
        "delete": ({}, "ann: deleted"),
        "delete_selected": ({}, "bob: deleted"),
        "make_login_links": ({}, "login link for ann"),
        "<id>/password/": ({"password1": PASSWORD, "password2": PASSWORD}, "ann: password set"),
    },
    Token: {
        "change": ({"name": "laptop"}, "name from test to laptop"),
        "delete": ({}, "test of ann: deleted"),
        "delete_selected": ({}, "test of bob: deleted"),
    },
    Project: {
        "add": ({"name": "speech"}, "with name speech"),
        "change": ({"max_gpus": 4}, "most cards from none to 4"),
    },
    Job: {"cancel": ({}, "Cancelled job")},
    Node: {
        "add": ({"name": "elm"}, "elm"),
        "change": ({"slots": 3}, "to 3"),
        "uncordon": ({}, "birch"),
        "revoke": ({}, "birch"),
        "retire": ({}, "birch"),
        "import": ({"previewed": base64.b64encode(b"nodes: [{name: fir}]").decode()}, "fir"),
    },
    JoinToken: {
        "change": ({"uses_left": 5}, "to 5"),
        "delete": ({}, "deleted"),
        "delete_selected": ({}, "deleted"),
    },
    CardSpeed: {
        "add": ({"type": "H100", "speed": 3}, "with type H100"),
        "change": ({"speed": 4}, "from 2.0 to 4.0"),
        "delete": ({}, "deleted"),
        "delete_selected": ({}, "deleted"),
    },
    AccessAttempt: {"delete": ({}, "deleted"), "delete_selected": ({}, "deleted")},
}


def operations_of(page, request):
    allowed = {
        kind for kind in ("add", "change", "delete") if getattr(page, f"has_{kind}_permission")(request)
    }
    usual = {str(one.pattern) for one in admin.ModelAdmin.get_urls(page)}
    return allowed | set(page.get_actions(request)) | ({str(one.pattern) for one in page.get_urls()} - usual)


def test_the_table_has_all_that_the_admin_can_do(api):
    request = RequestFactory().get("/admin/")
    request.user = api.user
    found = {model: operations_of(page, request) for model, page in admin.site._registry.items()}
    assert {model: one for model, one in found.items() if one} == {one: set(ADMIN[one]) for one in ADMIN}


@pytest.mark.parametrize("model", ADMIN, ids=lambda model: model.__name__)
def test_all_that_the_admin_does_is_audited_in_words(api, host, person, model):
    host(), host("cedar"), person("ann"), person("bob")
    api.post("/nodes/birch/cordon", {"reason": "dust"})
    api.post("/nodes/cedar/cordon", {"reason": "dust"})
    api.submit(wait_for_hardware=True)
    for name in ("A100", "L4"):
        CardSpeed.objects.create(type=name, speed=2)
        AccessAttempt.objects.create(username=name, failures_since_start=1)
    rows = list(model.objects.order_by("-pk").values_list("pk", flat=True)[:2])[::-1]
    base = reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist")
    for operation, (values, words) in ADMIN[model].items():
        if operation in ("add", "change"):
            path = f"{base}add/" if operation == "add" else f"{base}{rows[0]}/change/"
            data = shown_in(api.page(path), **values)
        elif operation == "delete":
            path, data = f"{base}{rows[0]}/delete/", {"post": "yes"}
        elif values:
            path, data = base + operation.replace("<id>", str(rows[0])), values
        else:
            path, data = base, {"action": operation, "_selected_action": rows, "post": "yes"}
        with undone():
            _, entries = effects_of(lambda: api.browser.post(path, data))  # noqa: B023
        assert any(words in text for text in entries), (operation, entries)
        assert PASSWORD not in str(entries)


def test_entries_give_old_and_new_values_in_words(api, host, person):
    host()
    person("ann").submit(project="stray")
    api.send("PATCH", "/users/ann", {"role": "admin", "max_gpus": 2})
    api.put("/projects/stray", quota={"ram": "8GiB"})
    api.put("/me/notifications", notify_on=["failed"])
    for path in ("/old", "/new"):
        api.put("/datasets/scans", paths={"*": path})
    trail = list(AuditEntry.objects.values_list("text", flat=True))
    assert set(trail) >= {
        "Made project stray by naming it in a job",
        "Changed ann: role from member to admin; most cards from none to 2",
        "Changed project stray: most RAM from none to 8GiB; own quota from no to yes",
        "Changed their notifications: events from succeeded, failed to failed",
        "Set the data set scans: paths from *=/old to *=/new",
    }
    assert any("birch" in text and "nrol" in text for text in trail)
