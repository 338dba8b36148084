"""Sending a message through Apprise, which is imported late as it is large and often unused."""

import logging
from urllib.parse import quote

from fleet.accounts.models import User
from fleet.notifications.models import Destination
from fleet.vault import cipher
from gpufleet.errors import InvalidInput

PLACEHOLDERS = ("{email}", "{username}")

# Its warnings can quote a URL, with the password in it.
logging.getLogger("apprise").setLevel(logging.CRITICAL)


def _filled(url: str, email: str, username: str) -> str:
    return url.replace("{email}", quote(email, safe="@")).replace("{username}", quote(username, safe=""))


def service_of(url: str) -> str:
    """Return the name of the URL's service, or raise `InvalidInput` if Apprise does not know it."""
    import apprise

    if (plugin := apprise.Apprise.instantiate(_filled(url, "ann@lab.example", "ann"))) is None:
        examples = "slack://TOKEN/#channel or mailtos://USER:PASSWORD@HOST?to={email}"
        raise InvalidInput(("url", f"is not one that Apprise knows; write one such as {examples}"))
    return str(plugin.service_name)[:100]


def send(destination: Destination, to: User, title: str, body: str, kind: str = "") -> str:
    """Send a message. Return why that failed, or an empty string."""
    import apprise

    if (url := cipher.unseal(destination.sealed_url)) is None:
        return "it was stored under another vault key, so an admin must set it again"
    if "{email}" in url and not to.email:
        return f"{to} has no email address; add one on the account page"
    tones = {"succeeded": apprise.NotifyType.SUCCESS, "failed": apprise.NotifyType.FAILURE}
    sender = apprise.Apprise(
        asset=apprise.AppriseAsset(app_id="gpufleet", app_desc="gpufleet", async_mode=False)
    )
    sender.add(_filled(url, to.email, to.username))
    tone = tones.get(kind, apprise.NotifyType.INFO)
    sent = sender.notify(body=body, title=title, notify_type=tone, body_format=apprise.NotifyFormat.TEXT)
    return "" if sent else f"{destination.service} did not take it; an admin can check its URL"
