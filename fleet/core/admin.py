"""Base classes for the Django admin's pages."""

from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest

from fleet.core import changes
from fleet.core.locking import exclusive


class ReadOnlyAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """An admin page for rows that only `fleet.lifecycle` may change."""

    list_per_page, show_full_result_count = 50, False

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class OnlyChangesForm(forms.ModelForm):  # type: ignore[type-arg]
    """Saves only what was changed on the page, so a page that has long been open undoes nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name, field in self.fields.items():
            was_shown = not self.is_bound or self[name].html_initial_name in self.data
            field.show_hidden_initial = was_shown and not field.disabled

    def clean(self) -> dict[str, Any] | None:
        if self.instance.pk:
            for name in self.cleaned_data.keys() - self.changed_data:
                self.cleaned_data[name] = getattr(self.instance, name)
        return super().clean()


class LockedAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """An admin page that saves and deletes under the lock, and logs the old and new values.

    The audit trail copies each entry of the admin's log.
    """

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        with exclusive():
            return super().changeform_view(request, *args, **kwargs)

    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        with exclusive():
            return super().delete_view(request, *args, **kwargs)

    def construct_change_message(
        self, request: HttpRequest, form: Any, formsets: Any, add: bool = False
    ) -> Any:
        parts = [_described(form, add)]
        for formset in formsets or ():
            deleted, kind = (
                formset.deleted_forms if formset.can_delete else (),
                formset.model._meta.verbose_name,
            )
            for one in formset.forms:
                is_new = one in formset.extra_forms
                if one in deleted and not is_new:
                    parts.append(f"deleted {kind} {one.instance}")
                elif one.has_changed() and one not in deleted:
                    parts.append(f"{'added ' * is_new}{kind} {one.instance} ({_described(one, is_new)})")
        return "; ".join(filter(None, parts)) or "nothing changed"

    def log_deletions(self, request: HttpRequest, queryset: Any) -> Any:
        # One by one, as Django stores several entries without the signal that the audit trail hears.
        log = super().log_deletions
        return [log(request, [row]) for row in queryset]  # type: ignore[arg-type]


def _described(form: forms.BaseForm, is_new: bool) -> str:
    """Describe what a saved form changed. Of a password it says only that it was set."""
    old, new, changed = {}, {}, form.changed_data
    plain = [name for name in changed if "password" not in name]
    for bound in (form[name] for name in plain):
        label, is_row = str(bound.label).lower(), isinstance(bound.field, forms.ModelChoiceField)
        old[label] = bound.field.to_python(bound.initial) if is_row else bound.initial
        new[label] = form.cleaned_data.get(bound.name)
    said = changes.listed(new) if is_new else changes.between(old, new)
    return "; ".join(filter(None, [said, "password set" * (plain != changed)]))
