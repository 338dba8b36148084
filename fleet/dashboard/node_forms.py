"""The forms on the pages of nodes. The models of the REST API check their values."""

from typing import Any, ClassVar

from django import forms
from django.http import HttpRequest, QueryDict
from pydantic import ValidationError

from fleet.accounts.models import User
from fleet.inventory import card_settings, node_settings
from fleet.inventory.models import Gpu, Node
from gpufleet.errors import InvalidInput, UserError
from gpufleet.inventory.changes import NodeChanges
from gpufleet.inventory.schema import labels_text

_REFUSED = "refused node form"


def _text(label: str, placeholder: str = "", help_text: str = "", **more: Any) -> forms.CharField:
    widget = forms.TextInput({"placeholder": placeholder, "autocomplete": "off", **more})
    return forms.CharField(label=label, required=False, help_text=help_text, widget=widget)


class NodeForm(forms.Form):
    """A form that keeps what was typed, and says why it was refused, across the redirect after a POST."""

    actions: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def shown(cls, refused: dict[str, Any], **options: Any) -> "NodeForm":
        """Return the form as it was refused, if it is the one that was; else empty."""
        data = QueryDict(refused.get("data", ""))
        if data.get("action") not in cls.actions:
            return cls(**options)
        form = cls(data, **options)
        for key, what in refused["problems"]:
            if key in form.fields:
                form.add_error(key, f"{form[key].label}: {what}")
            else:
                form.add_error(None, f"{key}: {what}" if key else what)
        return form


def keep_refused(request: HttpRequest, path: str, error: ValidationError | UserError) -> None:
    """Keep a form's values and problems for the next view of the page at `path`."""
    found = InvalidInput.from_pydantic(error.errors()) if isinstance(error, ValidationError) else error
    problems = found.problems if isinstance(found, InvalidInput) else [("", str(found))]
    request.session[_REFUSED] = {"path": path, "data": request.POST.urlencode(), "problems": problems}


def take_refused(request: HttpRequest) -> dict[str, Any]:
    is_ours = "part" not in request.GET and request.session.get(_REFUSED, {}).get("path") == request.path
    return dict(request.session.pop(_REFUSED)) if is_ours else {}


class CordonForm(NodeForm):
    actions = ("cordon",)
    gpu = forms.CharField(label="What", required=False, widget=forms.Select)
    reason = _text("Reason", required=True)

    def __init__(self, data: QueryDict | None = None, *, cards: list[Gpu]) -> None:
        super().__init__(data, auto_id="cordon-%s")
        choices = [("", "The whole node"), *((card.index, f"Card {card.index}") for card in cards)]
        self.fields["gpu"].widget.choices = choices


class DrainForm(NodeForm):
    actions = ("drain",)
    deadline = _text("Deadline, from now", required=True)
    reason = _text("Reason", required=True)

    def __init__(self, data: QueryDict | None = None) -> None:
        super().__init__(data, auto_id="drain-%s", initial={"deadline": "2h"})


class SettingsForm(NodeForm):
    """Sends only what was changed on the page, so a page that has long been open undoes nothing."""

    actions = ("set",)
    labels = _text("Labels", "room=lab2; floor=3")
    slots = _text("Job slots", "no limit", inputmode="numeric")
    host = _text("Host name", "for reference")
    cpus = _text("Declared CPUs", "none")
    ram_mb = _text("Declared RAM", "none", "In MiB, or such as 64GiB.")
    owner = _text("Owner", "nobody", "Whose workstation it is.", list="people")
    hours = _text("Lending hours", "always", "Such as 19:00-08:00; Sat-Sun.")
    time_zone = _text("Time zone", "the host's own", "Such as Europe/Berlin.")
    trust_everyone = forms.BooleanField(label="Trust everyone", required=False)
    notes = forms.CharField(label="Notes", required=False, widget=forms.Textarea({"rows": 2}))

    def __init__(self, data: QueryDict | None = None, *, node: Node, user: User, cards: list[Gpu]) -> None:
        initial = node_settings.values_of(node) | {"labels": labels_text(node.labels)}
        initial["cpus"] = node.declared_cpus and f"{node.declared_cpus:g}"
        super().__init__(data, auto_id="set-%s", initial=initial)
        self._cards = cards if user.is_superuser else []
        if not user.is_superuser:
            self.fields = {key: one for key, one in self.fields.items() if key in node_settings.OWNERS_KEYS}
        for card in self._cards:
            usual = {
                "usable_share": "0.6" if card.unified else "0.85",
                "speed": str(card.tested_speed or "its type's"),
            }
            for key, label in (("usable_share", "Usable share"), ("speed", "Speed")):
                self.fields[f"{key}-{card.index}"] = _text(f"{label} of card {card.index}", usual[key])
                self.initial[f"{key}-{card.index}"] = getattr(card, key)
        for field in self.fields.values():
            field.show_hidden_initial = True

    def of_cards(self) -> list[forms.BoundField]:
        return [field for field in self if "-" in field.name]

    def requests(self) -> list[NodeChanges]:
        """Return what was changed, as one request for the node and one for each setting of a card."""
        changed = {name: self[name].data for name in self.changed_data}
        asked = [NodeChanges.model_validate({key: one for key, one in changed.items() if "-" not in key})]
        for card in self._cards:
            for key in (key for key in card_settings.SETTINGS if f"{key}-{card.index}" in changed):
                name = f"{key}-{card.index}"
                try:
                    asked.append(NodeChanges.model_validate({"gpu": card.index, key: changed[name]}))
                except ValidationError as error:
                    problems = InvalidInput.from_pydantic(error.errors()).problems
                    raise InvalidInput(*((name, what) for _, what in problems)) from None
        return [one for one in asked if one.model_fields_set]


class ManyForm(NodeForm):
    actions = ("cordon", "drain", "uncordon", "set", "retire")
    SETTINGS: ClassVar[dict[str, tuple[str, str]]] = {
        "add_labels": ("Add or change labels", "room=lab2; floor=3"),
        "remove_labels": ("Remove labels", "their keys: room, floor"),
        "trust_everyone": ("Trust everyone", "yes or no"),
        "slots": ("Job slots", "a number, or none"),
        "owner": ("Owner", "a person, or none"),
        "hours": ("Lending hours", "19:00-08:00; Sat-Sun, or none"),
        "time_zone": ("Time zone", "Europe/Berlin, or none"),
        "usable_share": ("Usable share of each card", "0.9, or none"),
        "speed": ("Speed of each card", "1 for an RTX 4090, or none"),
        "cpus": ("Declared CPUs", "a number, or none"),
        "ram_mb": ("Declared RAM", "64GiB, or none"),
        "notes": ("Notes", "any text, or none"),
    }
    reason = _text("Reason")
    deadline = _text("Deadline, from now")
    cards = forms.BooleanField(label="Their cordoned cards too", required=False)
    setting = forms.CharField(label="Setting", required=False)
    value = _text("Value")

    def __init__(self, data: QueryDict | None = None) -> None:
        initial = {"deadline": "2h", "cards": True}
        super().__init__(data, auto_id="many-%s", initial=initial)

    def changes(self) -> NodeChanges:
        key, text = self.data.get("setting", ""), self.data.get("value", "").strip()
        if key not in self.SETTINGS or not text:
            raise InvalidInput(("value", "is required; the word none clears a setting"))
        try:
            return NodeChanges.model_validate({key: "" if (key, text) == ("notes", "none") else text})
        except ValidationError as error:
            problems = InvalidInput.from_pydantic(error.errors()).problems
            raise InvalidInput(*(("value", what) for _, what in problems)) from None
