from django import forms
from django.contrib import messages
from django.contrib.auth import login, update_session_auth_hash
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.forms import PasswordChangeForm, SetPasswordForm
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET, require_POST

from fleet.accounts import tokens
from fleet.accounts.auth import person
from fleet.accounts.models import Token


class TokenForm(forms.Form):
    name = forms.CharField(max_length=100, label="What is it for?", initial="my laptop")


@login_not_required
@require_GET
def login_link(request: HttpRequest, secret: str) -> HttpResponse:
    if user := tokens.spend_login_link(secret):
        login(request, user)
    elif not request.user.is_authenticated:
        messages.error(request, "That link was used or has expired. `gpufleet open` prints a new one.")
    return redirect("fleet")


@never_cache
def account(request: HttpRequest) -> HttpResponse:
    user = person(request)
    action = request.POST.get("action")
    password_form = (PasswordChangeForm if user.has_usable_password() else SetPasswordForm)(
        user, request.POST if action == "password" else None
    )
    for field in password_form.fields.values():
        field.widget.attrs.pop("autofocus", None)
    if password_form.is_valid():
        update_session_auth_hash(request, password_form.save())
        messages.success(request, "Your password is set.")
        return redirect("account")
    token_form = TokenForm(request.POST if action == "token" else None)
    context = {
        "password_form": password_form,
        "token_form": token_form,
        "secret": token_form.is_valid() and tokens.issue_token(user, token_form.cleaned_data["name"]),
        "tokens": user.tokens.filter(kind=Token.Kind.API).order_by("-pk"),
    }
    return render(request, "accounts/account.html", context)


@require_POST
def revoke_token(request: HttpRequest, token_id: int) -> HttpResponse:
    if person(request).tokens.filter(pk=token_id).delete()[0]:
        messages.success(request, "The token is revoked.")
    return redirect("account")
