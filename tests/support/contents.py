"""All that a server shows of what is stored, so that two servers can be compared."""

import hashlib

_LISTS = ("jobs", "sweeps", "adapters", "users", "projects", "secrets", "datasets", "destinations", "audit")
_OF_THE_MOMENT = ("eta", "last_login", "last_used_at")


def everything(lab):
    """By path. Files are given by their hash."""
    found = {f"/{name}": _settled(lab.get(f"/{name}")["items"]) for name in _LISTS}
    found["/nodes"] = [
        [node["name"], node["labels"], [card["uuid"] for card in node["gpus"]]]
        for node in lab.get("/nodes")["items"]
    ]
    files = []
    for job in found["/jobs"]:
        for attempt in job["attempts"]:
            base, query = f"/jobs/{job['id']}", f"?attempt={attempt['number']}"
            files.append(f"{base}/logs{query}")
            for path in (f"{base}/events", f"{base}/metrics{query}"):
                found[path] = lab.http.get(path).raise_for_status().json()["items"]
            for area in (query, f"{query}&checkpoint=true"):
                listed = lab.http.get(f"{base}/artifacts{area}").raise_for_status().json()["items"]
                files += [f"{base}/artifacts/{file['path']}{area}" for file in listed]
    for path in files:
        found[path] = hashlib.sha256(lab.http.get(path).raise_for_status().content).hexdigest()
    return found


def _settled(items):
    return [{key: value for key, value in item.items() if key not in _OF_THE_MOMENT} for item in items]
