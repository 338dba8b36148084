"""The page for a user's own limits, password, tokens, secrets and notifications."""

from axes.utils import reset
from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.forms import PasswordChangeForm, SetPasswordForm
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils import timezone
from django.views.decorators.cache import never_cache

from fleet.accounts import audit, login_links
from fleet.accounts.auth import person
from fleet.accounts.models import User
from fleet.api.notifications import get_subscription
from fleet.api.projects import projects
from fleet.api.tokens import tokens_of
from fleet.dashboard.views.live import render_live
from fleet.jobs.models.jobs import ACTIVE
from fleet.jobs.models.projects import DEFAULT
from fleet.notifications.models import Destination
from fleet.serializers.lab_serializer import LabSerializer, own_use
from gpufleet import schemas


@never_cache
def account(request: HttpRequest) -> HttpResponse:
    user = person(request)
    needs_old = user.has_usable_password() and not login_links.was_just_opened(request)
    form = (PasswordChangeForm if needs_old else SetPasswordForm)(user, request.POST or None)
    for field in form.fields.values():
        field.widget.attrs.pop("autofocus", None)
    if form.is_valid():
        update_session_auth_hash(request, form.save())
        login_links.password_was_set(request)
        reset(username=user.username)  # Wrong guesses at the old password no longer lock the name.
        audit.record(user, "Changed their password" if needs_old else "Set their password")
        messages.success(request, "Your password is set.")
        return redirect("account")
    context = {
        "password_form": form,
        "needs_old": needs_old,
        **own_use(user),
        "projects": _projects_of(user),
        "tokens": tokens_of(user).order_by("-pk"),
        "now": timezone.now(),
        "secrets": user.secrets.order_by("name"),
        "destinations": Destination.objects.order_by("name"),
        "wishes": get_subscription(request),
        "happenings": ("started", "succeeded", "failed", "cancelled"),
    }
    return render_live(request, "account", context, parts=("tokens", "limits"))


def _projects_of(user: User) -> list[schemas.Project]:
    """Return `default`, and the projects that the person is in or has active jobs in."""
    in_use = user.jobs.filter(state__in=ACTIVE).values("project")
    theirs = Q(name=DEFAULT) | Q(pk__in=list(user.project_roles)) | Q(pk__in=in_use)
    return list(map(LabSerializer().project, projects().filter(theirs).order_by("name")))
