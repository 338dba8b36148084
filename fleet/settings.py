"""Settings, from GPUFLEET_* variables. docs/configuration.md lists them."""

import hashlib
import importlib.util
import os
import secrets
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import dj_database_url

from gpufleet.connection import clean_url
from gpufleet.errors import UserError
from gpufleet.files import data_folder, write_private
from gpufleet.units import MIB, parse_duration, parse_size

T = TypeVar("T")


def _read(name: str, parse: Callable[[str], T], default: str) -> T:
    try:
        return parse(os.environ.get(f"GPUFLEET_{name}") or default)
    except ValueError as error:
        raise UserError(f"GPUFLEET_{name}: {error}") from None


def _seconds(text: str) -> float:
    seconds = float(text) if text.replace(".", "", 1).isdigit() else parse_duration(text)
    if seconds < 0.1:
        raise ValueError(f"{text} is too short; give 0.1s or more")
    return seconds


def _ports(text: str) -> range:
    low, _, high = text.partition("-")
    if not (low.isdigit() and high.isdigit() and 1024 <= int(low) <= int(high) <= 65535):
        raise ValueError(f"{text!r} is not a range of ports; write one such as 29500-29999")
    return range(int(low), int(high) + 1)


def _secret_key(path: Path) -> str:
    if not path.exists():
        write_private(path, secrets.token_urlsafe(50))
    return path.read_text().strip()


HOME = _read("HOME", Path, str(data_folder("server"))).expanduser().resolve()
SYNC_INTERVAL_S = _read("SYNC_INTERVAL", _seconds, "1s")
OFFLINE_AFTER_S = max(_read("OFFLINE_AFTER", _seconds, "15s"), 3 * SYNC_INTERVAL_S)
LEASE_S = max(_read("LEASE", _seconds, "10m"), OFFLINE_AFTER_S)
MAX_UPLOAD_BYTES = _read("MAX_UPLOAD", parse_size, "2GiB") * MIB
MAX_ARTIFACT_BYTES = _read("MAX_ARTIFACT", parse_size, "256GiB") * MIB
GANG_PORTS = _read("GANG_PORTS", _ports, "29500-29999")
MAX_HOLD_S = _read("MAX_HOLD", _seconds, "24h")
PUBLIC_URL = _read("PUBLIC_URL", lambda url: url and clean_url(url), "")
POLICY = _read("POLICY", str, "balanced")
REDIS_URL = _read("REDIS_URL", str, "")
_DATABASE_URL = _read("DATABASE_URL", str, "")

SECRET_KEY = _secret_key(HOME / "secret_key")
VAULT_KEY = _read("VAULT_KEY", str, "") or _secret_key(HOME / "vault_key")
SSO_HEADER, SSO_SECRET = _read("SSO_HEADER", str, ""), _read("SSO_SECRET", str, "")
if SSO_HEADER and len(SSO_SECRET) < 16:
    raise UserError(
        "GPUFLEET_SSO_HEADER needs a GPUFLEET_SSO_SECRET of 16 characters or more, for the proxy to send."
    )
DEBUG = False
ALLOWED_HOSTS = _read("ALLOWED_HOSTS", str, "localhost,127.0.0.1,[::1]").replace(" ", "").split(",")
if PUBLIC_URL:
    ALLOWED_HOSTS.append(urlsplit(PUBLIC_URL).hostname or "")
    CSRF_TRUSTED_ORIGINS = [PUBLIC_URL]
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = _read("TLS", bool, "")
# Browsers share cookies between ports, so two servers on one host need names of their own.
_SUFFIX = hashlib.sha256(str(HOME).encode()).hexdigest()[:8]
SESSION_COOKIE_NAME, CSRF_COOKIE_NAME = f"gpufleet_session_{_SUFFIX}", f"gpufleet_csrf_{_SUFFIX}"

INSTALLED_APPS = [
    "fleet.dashboard",
    "fleet.accounts",
    "fleet.inventory",
    "fleet.jobs",
    "fleet.adapters",
    "fleet.vault",
    "fleet.notifications",
    "fleet.reports",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_htmx",
    "axes",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "fleet.web.headers.content_security_policy",
    "fleet.web.headers.readers_time_zone",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "fleet.accounts.audit.remember_address",
    "fleet.accounts.sso.sign_in_by_header",
    # Ahead of the CSRF check, which reads the body: an anonymous upload is refused unread.
    "fleet.accounts.middleware.LoginRequired",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "axes.middleware.AxesMiddleware",
]
ROOT_URLCONF = "fleet.urls"
APPEND_SLASH = False
_PACKAGE = Path(__file__).parent
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        # A wheel carries the templates inside this package; a checkout has them beside it.
        "DIRS": [
            _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"
        ],
        "APP_DIRS": True,
        "OPTIONS": {
            "builtins": ["fleet.dashboard.templatetags.display"],
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    }
]

DATABASES: dict[str, Any] = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": HOME / "gpufleet.sqlite3",
        "CONN_MAX_AGE": None,
        "OPTIONS": {
            "transaction_mode": "IMMEDIATE",
            "timeout": 30,
            # FULL, so that an acknowledged submission survives a power cut.
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
        },
    }
}
if _DATABASE_URL:
    if not _DATABASE_URL.startswith(("postgres://", "postgresql://")):
        raise UserError("GPUFLEET_DATABASE_URL must start with postgresql://. Leave it unset for SQLite.")
    DATABASES["default"] = dj_database_url.parse(_DATABASE_URL, conn_health_checks=True)
    DATABASES["default"].setdefault("OPTIONS", {})["pool"] = {"min_size": 2, "max_size": 30, "timeout": 10}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

CHANNEL_LAYERS: dict[str, Any] = {"default": {"BACKEND": "channels.layers.InMemoryChannelLayer"}}
if REDIS_URL:
    CHANNEL_LAYERS["default"] = {
        "BACKEND": "channels_redis.core.RedisChannelLayer",
        # The layer blocks for 5 s at a time, which redis-py's default timeout would cut short.
        "CONFIG": {"hosts": [{"address": REDIS_URL, "socket_timeout": 15}]},
    }

AUTH_USER_MODEL = "accounts.User"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("MinimumLength", "CommonPassword", "UserAttributeSimilarity")
]
LOGIN_BACKEND = "django.contrib.auth.backends.ModelBackend"
AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", LOGIN_BACKEND]
AXES_FAILURE_LIMIT, AXES_COOLOFF_TIME = 5, timedelta(minutes=15)
# By name alone: a lab shares one address, and a guesser may have many. Links and tokens work meanwhile.
AXES_LOCKOUT_PARAMETERS, SILENCED_SYSTEM_CHECKS = ["username"], ["axes.W006"]
AXES_LOCKOUT_TEMPLATE = "accounts/locked.html"
AXES_RESET_ON_SUCCESS = AXES_DISABLE_ACCESS_LOG = True
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = AXES_VERBOSE = False
LOGIN_URL = LOGOUT_REDIRECT_URL = "login"
LOGIN_REDIRECT_URL = "fleet"

MEDIA_ROOT = HOME / "files"
STATIC_URL = "/static/"
_UPLOT = importlib.util.find_spec("uplot")
STATICFILES_DIRS = [("uplot", Path(_UPLOT.origin).parent / "static")] if _UPLOT and _UPLOT.origin else []
# Static files are served from the installed packages, so there is no collectstatic step.
WHITENOISE_USE_FINDERS = True
# fleet.web.bodies limits each route before Django sees the request.
DATA_UPLOAD_MAX_MEMORY_SIZE = 32 * MIB

TIME_ZONE = "UTC"
USE_I18N = False
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s server: %(message)s", "datefmt": "%H:%M:%S"}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
    "loggers": {
        "django": {"handlers": [], "level": "WARNING"},
        "django.request": {"level": "ERROR"},
        "axes": {"level": "ERROR"},
    },
}
