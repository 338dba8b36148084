"""The admin pages that edit and import nodes, join tokens and card speeds."""

import base64
from collections.abc import Callable
from typing import Any, ClassVar

from django import forms
from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import URLPattern, path
from pydantic import TypeAdapter, ValidationError

from fleet.accounts import auth
from fleet.accounts.models import User
from fleet.core.admin import LockedAdmin
from fleet.inventory import invalidation
from fleet.inventory.importing import import_nodes
from fleet.inventory.models import CardSpeed, Gpu, JoinToken, Node
from fleet.lifecycle import node_actions
from gpufleet.errors import InvalidInput, UserError
from gpufleet.inventory.schema import Labels


class LabelsField(forms.CharField):
    def prepare_value(self, value: Any) -> Any:
        return "; ".join(f"{key}={text}" for key, text in value.items()) if isinstance(value, dict) else value

    def has_changed(self, initial: Any, data: Any) -> bool:
        return bool(self.prepare_value(initial or {}) != (data or ""))

    def clean(self, value: Any) -> Any:
        try:
            return TypeAdapter(Labels).validate_python(super().clean(value))
        except ValidationError as error:
            raise forms.ValidationError(str(InvalidInput.from_pydantic(error.errors()))) from None


class NodeForm(forms.ModelForm):  # type: ignore[type-arg]
    labels = LabelsField(
        required=False, help_text="Such as: room=lab2; owner=ann", widget=forms.TextInput({"size": 60})
    )


class DeclaredCards(admin.TabularInline):  # type: ignore[type-arg]
    model = Gpu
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


def _action(operation: Callable[[Node, User], None], description: str) -> Any:
    """Wrap an operation on a node as an admin action."""

    def act(_: Any, request: HttpRequest, nodes: QuerySet[Node]) -> None:
        for node in nodes:
            try:
                operation(node, auth.admin(request))
                messages.success(request, f"{node}: done.")
            except UserError as error:
                messages.error(request, str(error))

    act.__name__ = operation.__name__
    return admin.action(description=description)(act)


@admin.register(Node)
class NodeAdmin(LockedAdmin):
    form = NodeForm
    fields = (
        "name",
        "host",
        "labels",
        "slots",
        "trust_everyone",
        "declared_cpus",
        "declared_ram_mb",
        "notes",
    )
    list_display = (
        *("name", "host", "online", "labels_text", "slots"),
        *("cordon_reason", "last_seen_at", "retired_at"),
    )
    list_filter = ("online", ("retired_at", admin.EmptyFieldListFilter))
    search_fields = ("name", "host", "notes")
    inlines = [DeclaredCards, FoundCards]
    actions = [
        _action(node_actions.uncordon, "Put back in service"),
        _action(node_actions.revoke, "Revoke the credential"),
        _action(node_actions.retire, "Retire, keeping history"),
    ]

    @admin.display(description="labels")
    def labels_text(self, node: Node) -> Any:
        return LabelsField().prepare_value(node.labels)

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
                raw = upload.read() if upload else base64.b64decode(request.POST.get("previewed", ""))
                result = import_nodes(raw, auth.admin(request), dry_run=bool(upload))
            except (UserError, ValueError) as error:
                context["problems"] = str(error).splitlines()
            else:
                if result.applied:
                    counts = (len(result.created), len(result.updated), len(result.unchanged))
                    messages.success(request, "Imported: {} added, {} changed, {} unchanged.".format(*counts))
                    return redirect("admin:inventory_node_changelist")
                context |= {"result": result, "previewed": base64.b64encode(raw).decode()}
        return render(request, "admin/inventory/node/import.html", context)


@admin.register(JoinToken)
class JoinTokenAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """Lists join tokens, and revokes one by deleting it. The "Add a node" page makes them."""

    list_display = ("id", "created_by", "created_at", "expires_at", "uses_left")
    readonly_fields = ("created_by", "created_at")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False


@admin.register(CardSpeed)
class CardSpeedAdmin(LockedAdmin):
    list_display = ("type", "speed", "measured", "runs")

    def save_model(self, *args: Any) -> None:
        super().save_model(*args)
        invalidation.touch_all()

    def delete_model(self, *args: Any) -> None:
        super().delete_model(*args)
        invalidation.touch_all()

    def delete_queryset(self, *args: Any) -> None:
        super().delete_queryset(*args)
        invalidation.touch_all()
