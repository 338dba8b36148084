"""Tokens that only read, or that reach one project."""

import re

from tests.fleet.test_permissions import PRIVATE, ROWS, answer_to, filled, world

__all__ = ["world"]
OF_THE_API = [row for row in ROWS if re.match("/api/v1/(?!openapi|worker)", row[2])]


def allowed_with(api, places, **limits):
    """Yield each route that an admin's token with these limits gets through, with the answer."""
    headers = {"Authorization": f"Bearer {api.post('/tokens', {'name': 't', **limits}).json()['token']}"}
    for _, method, pattern, body in OF_THE_API:
        status, text = answer_to(method, pattern.format(**places), filled(body, places), headers)
        assert status < 500
        if status < 400:
            yield f"{method} {pattern.removeprefix('/api/v1')}", text


def test_a_read_only_token_changes_nothing(api, world):
    allowed = dict(allowed_with(api, world[1], read_only=True))
    assert PRIVATE in allowed["GET /jobs/{job_id}/logs"]
    assert {one for one in allowed if not one.startswith("GET")} <= {
        "POST /jobs/preview",
        "POST /jobs/from-sbatch",
    }


def test_a_projects_token_neither_reads_nor_changes_anything_of_another(api, world):
    allowed = dict(allowed_with(api, world[1], project="speech"))
    assert [route for route, text in allowed.items() if PRIVATE in text] == []
    changing = {route for route in allowed if not route.startswith("GET") and "/uploads" not in route}
    assert changing - {"POST /jobs/from-sbatch"} == {"POST /jobs", "POST /jobs/cancel"}
    assert '"project": "speech"' in allowed["POST /jobs"] and '"job_ids": []' in allowed["POST /jobs/cancel"]
    own = dict(allowed_with(api, world[1], project="vision"))
    assert PRIVATE in own["GET /jobs/{job_id}/logs"] and "POST /jobs/{job_id}/cancel" in own
    assert "POST /tokens" not in own and "POST /login-links" not in own
