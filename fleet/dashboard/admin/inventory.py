"""The admin pages that edit and import nodes, join tokens and card speeds."""

import base64
import binascii
from collections.abc import Callable
from typing import Any, ClassVar

from django import forms
from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import URLPattern, path
from pydantic import BaseModel, ValidationError

from fleet.accounts import auth
from fleet.accounts.models import User
from fleet.core.admin import LockedAdmin, OnlyChangesForm
from fleet.inventory import invalidation, node_settings, versions
from fleet.inventory.importing import import_nodes
from fleet.inventory.models import CardSpeed, Gpu, JoinToken, Node
from fleet.lifecycle import node_actions
from gpufleet.errors import InvalidInput, UserError
from gpufleet.inventory.changes import NodeChanges, NodeSelection
from gpufleet.inventory.schema import MOST_CARDS, CardEntry, labels_text


class LabelsField(forms.CharField):
    def prepare_value(self, value: Any) -> Any:
        return labels_text(value) if isinstance(value, dict) else value

    def has_changed(self, initial: Any, data: Any) -> bool:
        return bool(self.prepare_value(initial or {}) != (data or ""))


class CheckedForm(OnlyChangesForm):
    """Checks what was changed by the model that checks it in requests and imports."""

    checker: ClassVar[type[BaseModel]]
    keys: ClassVar[dict[str, str]]
    """The checker's key for each field."""

    def clean(self) -> dict[str, Any] | None:
        # A formset adds fields, such as DELETE, that the row does not have.
        added = {
            name: self.cleaned_data.pop(name) for name in self.cleaned_data.keys() - self.base_fields.keys()
        }
        super().clean()
        self.cleaned_data |= added
        for name, key in self.keys.items():
            if name in self.cleaned_data and (name in self.changed_data or not self.instance.pk):
                try:
                    self.cleaned_data[name] = getattr(
                        self.checker.model_validate({key: self.cleaned_data[name]}), key
                    )
                except ValidationError as error:
                    problems = InvalidInput.from_pydantic(error.errors()).problems
                    self.add_error(name, [f"{self[name].label}: {what}" for _, what in problems])
        return self.cleaned_data


class NodeForm(CheckedForm):
    checker = NodeChanges
    keys = {name: key for key, name in node_settings.FIELDS.items() if key != "owner"}
    labels = LabelsField(
        required=False, help_text="Such as: room=lab2; floor=3", widget=forms.TextInput({"size": 60})
    )


class CardForm(CheckedForm):
    checker = CardEntry
    keys = {"vram_total_mb": "vram_mb", **{key: key for key in ("type", "uuid", "usable_share", "speed")}}


class DeclaredCardsSet(forms.BaseInlineFormSet):  # type: ignore[type-arg]
    def clean(self) -> None:
        super().clean()
        kept = [
            form.cleaned_data
            for form in self.forms
            if form.is_valid() and not form.cleaned_data.get("DELETE")
        ]
        uuids = [uuid.lower() for row in kept if (uuid := row.get("uuid"))]
        if len(set(uuids)) < len(uuids):
            raise forms.ValidationError("Two of these cards have the same UUID. Correct one of them.")


class DeclaredCards(admin.TabularInline):  # type: ignore[type-arg]
    model, form, formset = Gpu, CardForm, DeclaredCardsSet
    max_num = MOST_CARDS
    verbose_name, verbose_name_plural = "declared card", "declared cards (these count until a worker reports)"
    fields: ClassVar[Any] = ("index", "type", "vram_total_mb", "unified", "uuid", "usable_share", "speed")
    extra = 0

    def get_queryset(self, request: HttpRequest) -> QuerySet[Gpu]:
        return Gpu.objects.filter(found=False)


class FoundCards(DeclaredCards):
    verbose_name = verbose_name_plural = "found cards"
    readonly_fields = ("index", "type", "vram_total_mb", "unified", "uuid", "simulated", "missing")
    fields = (*readonly_fields, "usable_share", "speed")
    can_delete, max_num = False, 0

    def get_queryset(self, request: HttpRequest) -> QuerySet[Gpu]:
        return Gpu.objects.filter(found=True, removed=False)


def _action(operation: Callable[[Node, User], str], description: str) -> Any:
    """Wrap an operation on a node as an admin action, which is done to all of the nodes or to none."""

    def act(_: Any, request: HttpRequest, nodes: QuerySet[Node]) -> None:
        chosen, by = NodeSelection(nodes=[node.name for node in nodes]), auth.admin(request)
        try:
            for outcome in node_actions.to_each(chosen, lambda node: operation(node, by)).values():
                messages.success(request, outcome)
        except UserError as error:
            messages.error(request, str(error))

    act.__name__ = operation.__name__
    return admin.action(description=description)(act)


@admin.register(Node)
class NodeAdmin(LockedAdmin):
    form = NodeForm
    fields = (
        *("name", "host", "labels", "slots", "trust_everyone", "owner", "hours", "time_zone"),
        *("declared_cpus", "declared_ram_mb", "notes"),
    )
    list_display = (
        *("name", "host", "online", "version", "its_labels", "slots", "trust_everyone", "owner"),
        *("cordon_reason", "last_seen_at", "retired_at"),
    )
    list_filter = ("online", ("retired_at", admin.EmptyFieldListFilter))
    list_select_related = ("owner",)
    search_fields = ("name", "host", "notes")
    inlines = [DeclaredCards, FoundCards]
    actions = [
        _action(node_actions.uncordon, "Put back in service"),
        _action(node_actions.revoke, "Revoke the credential"),
        _action(node_actions.retire, "Retire, keeping history"),
    ]

    @admin.display(description="labels")
    def its_labels(self, node: Node) -> Any:
        return labels_text(node.labels)

    def version(self, node: Node) -> str:
        return str(node.facts.get("version", "")) + " (behind)" * versions.is_outdated(node)

    def log_change(self, request: HttpRequest, node: Node, message: Any) -> Any:
        node.note(f"Changed in the admin by {request.user}: {message}")
        return super().log_change(request, node, message)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def save_model(self, request: HttpRequest, node: Node, form: Any, change: bool) -> None:
        # Only what the admin changed: heartbeats and the planner write the other columns meanwhile.
        node.save(update_fields=form.changed_data if change else None)
        invalidation.touch(node.pk, plan=True)

    def save_formset(self, request: HttpRequest, form: Any, formset: Any, change: bool) -> None:
        formset.save(commit=False)
        for gpu in formset.deleted_objects:
            gpu.delete()
        for gpu, fields in formset.changed_objects:
            gpu.save(update_fields=fields)
        for gpu in formset.new_objects:
            # Each new row of the form starts at index 0.
            taken = set(gpu.node.gpus.filter(found=False).values_list("index", flat=True))
            gpu.index = max(taken) + 1 if gpu.index in taken else gpu.index
            gpu.save()

    def get_urls(self) -> list[URLPattern]:
        importing = path("import", self.admin_site.admin_view(self.import_view), name="import-nodes")
        return [importing, *super().get_urls()]

    def import_view(self, request: HttpRequest) -> HttpResponse:
        """Preview an uploaded file, or import the one that the preview's form sends back."""
        context = {**self.admin_site.each_context(request), "title": "Import nodes", "opts": self.opts}
        if request.method == "POST":
            upload = request.FILES.get("file")
            try:
                raw = (
                    upload.read() if upload else base64.b64decode(request.POST.get("previewed", "").encode())
                )
                result = import_nodes(raw, auth.admin(request), dry_run=bool(upload))
            except binascii.Error:
                context["problems"] = ["The previewed file did not come back whole. Choose it again."]
            except UserError as error:
                context["problems"] = str(error).splitlines()
            else:
                if result.applied:
                    counts = (len(result.created), len(result.updated), len(result.unchanged))
                    messages.success(request, "Imported: {} added, {} changed, {} unchanged.".format(*counts))
                    return redirect("admin:inventory_node_changelist")
                context |= {"result": result, "previewed": base64.b64encode(raw).decode()}
        return render(request, "admin/inventory/node/import.html", context)


@admin.register(JoinToken)
class JoinTokenAdmin(LockedAdmin):
    """Lists join tokens, and revokes one by deleting it. The "Add a node" page makes them."""

    list_display = ("id", "created_by", "created_at", "expires_at", "uses_left")
    readonly_fields = ("created_by", "created_at")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False


@admin.register(CardSpeed)
class CardSpeedAdmin(LockedAdmin):
    list_display = ("type", "speed", "tested", "measured", "runs")

    def save_model(self, *args: Any) -> None:
        super().save_model(*args)
        invalidation.touch_all()

    def delete_model(self, *args: Any) -> None:
        super().delete_model(*args)
        invalidation.touch_all()

    def delete_queryset(self, *args: Any) -> None:
        super().delete_queryset(*args)
        invalidation.touch_all()
