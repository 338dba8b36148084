"""Names, data sets, destinations and secrets: what is refused, asked about or warned of."""

import pytest


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/datasets/scans", {"paths": {"*": "/data"}}),
        ("/destinations/chat", {"url": "json://127.0.0.1:1"}),
        ("/secrets/KEY", {"value": "long enough"}),
        ("/projects/vision", {}),
    ],
)
def test_a_put_that_only_adds_is_refused_under_a_used_name(api, path, body):
    def add():
        return api.client.put(f"/api/v1{path}", body, "application/json", headers={"If-None-Match": "*"})

    assert [add().status_code, add().status_code, api.send("PUT", path, body).status_code] == [200, 412, 200]


def test_a_data_set_warns_of_a_path_that_its_hosts_do_not_find(api, host):
    birch, cedar = host(), host("cedar")
    made = api.put("/datasets/scans", paths={"*": "/data", "cedar": "/scratch"})
    assert made["unchecked_on"] == ["birch", "cedar"] and "No host has found" in made["warning"]
    assert [one.send().json()["data_paths"] for one in (birch, cedar)] == [["/data"], ["/scratch"]]

    def after_finding(**found):
        for one, path in ((birch, "/data"), (cedar, "/scratch")):
            one.facts["data_paths"] = {path: found[one.name]}
            one.sync()
        return api.get("/datasets").json()["items"][0]

    assert "on birch, cedar, and no host has found it" in after_finding(birch=False, cedar=False)["warning"]
    assert after_finding(birch=True, cedar=False)["missing_on"] == ["cedar"]
    assert "does not exist on cedar" in api.page("/datasets")
    assert after_finding(birch=True, cedar=True)["warning"] == ""


def test_a_bad_name_is_refused_in_plain_words(api):
    said = api.post("/users", {"username": "ann lee"}).json()["detail"]
    assert "no space" in said and "^" not in said
    refused = api.send("PUT", "/secrets/a%2Fb", {"value": "long enough"})
    assert refused.status_code == 422 and "such as HF_TOKEN" in refused.json()["detail"]
