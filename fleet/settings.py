"""Settings, from GPUFLEET_* variables. docs/configuration.md lists them."""

import hashlib
import importlib.util
import os
import secrets
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import dj_database_url
from xstatic.pkg import termjs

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


def _keep(text: str) -> float | None:
    return None if text.lower() == "forever" else parse_duration(text)


def _redis_url(text: str) -> str:
    if text and urlsplit(text).scheme not in ("redis", "rediss"):
        raise ValueError("must start with redis:// or rediss://")
    return text


def _one_of(*choices: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return check


def _secret_key(path: Path) -> str:
    if not path.exists():
        write_private(path, secrets.token_urlsafe(50), replace=False)
    return path.read_text().strip()


HOME = _read("HOME", Path, str(data_folder("server"))).expanduser().resolve()
SYNC_INTERVAL_S = _read("SYNC_INTERVAL", _seconds, "1s")
OFFLINE_AFTER_S = max(_read("OFFLINE_AFTER", _seconds, "15s"), 3 * SYNC_INTERVAL_S)
LEASE_S = max(_read("LEASE", _seconds, "10m"), OFFLINE_AFTER_S)
MAX_UPLOAD_BYTES = _read("MAX_UPLOAD", parse_size, "2GiB") * MIB
MAX_ARTIFACT_BYTES = _read("MAX_ARTIFACT", parse_size, "256GiB") * MIB
MAX_WORKDIR_BYTES = _read("MAX_WORKDIR", parse_size, "10GiB") * MIB
KEEP_ON_HOST_S = _read("KEEP_ON_HOST", _seconds, "14d")
DISK_RESERVE_BYTES = _read("DISK_RESERVE", lambda size: parse_size(size) * MIB if size else None, "")
STALL_TIMEOUT_S = _read("STALL_TIMEOUT", _seconds, "2m")
SERVICE_PORTS: Sequence[int] = _read("SERVICE_PORTS", _ports, "18400-18499")
SERVICE_PORTS_ARE_GIVEN = _read("SERVICE_PORTS", bool, "")
GANG_PORTS = _read("GANG_PORTS", _ports, "29500-29999")
MAX_HOLD_S = _read("MAX_HOLD", _seconds, "24h")
BOOK_AHEAD_S = _read("BOOK_AHEAD", _seconds, "30d")
OWNER_QUIET_S = _read("OWNER_QUIET", _seconds, "5m")
IDLE_LIMIT_S = _read("IDLE_LIMIT", _seconds, "1h")
PEER_ADDRESS = _read("PEER_ADDRESS", str, "127.0.0.1")
PUBLIC_URL = _read("PUBLIC_URL", lambda url: url and clean_url(url), "")
TLS_CERT = _read("TLS_CERT", str, "")
NODE_CA_CERT = _read("NODE_CA_CERT", str, "")
POLICY = _read("POLICY", str, "balanced")
KEEP_LOGS_S = _read("KEEP_LOGS", _keep, "365d")
KEEP_UPLOADS_S = _read("KEEP_UPLOADS", _keep, "180d")
KEEP_CHECKPOINTS_S = _read("KEEP_CHECKPOINTS", _keep, "60d")
KEEP_ARTIFACTS_S = _read("KEEP_ARTIFACTS", _keep, "forever")
KEEP_READINGS_S = _read("KEEP_READINGS", _keep, "90d")
TRUSTED_PROXIES = _read("TRUSTED_PROXIES", str, "127.0.0.1,::1")
REDIS_URL = _read("REDIS_URL", _redis_url, "")
NODE_REDIS_URL = REDIS_URL and _read(
    "NODE_REDIS_URL", lambda url: "" if url == "none" else _redis_url(url), REDIS_URL
)
_DATABASE_URL = _read("DATABASE_URL", str, "")

SECRET_KEY = _secret_key(HOME / "secret_key")
# The same for all servers that share a home, wherever each has it mounted.
HOME_ID = hashlib.sha256(f"home {SECRET_KEY}".encode()).hexdigest()[:8]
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
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = _read("TLS", bool, "") or PUBLIC_URL.startswith("https:")
if PUBLIC_URL.startswith("https:"):
    # Whoever forges this header only spares their own request the redirect.
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_SSL_REDIRECT, SECURE_SSL_HOST = True, urlsplit(PUBLIC_URL).netloc
    # A program has sent its token by then, so a redirect would protect nothing.
    SECURE_REDIRECT_EXEMPT = [r"^api/", r"^openai/", r"^metrics$"]
    SECURE_HSTS_SECONDS, SECURE_HSTS_INCLUDE_SUBDOMAINS = 180 * 86400, True
# Browsers share cookies between ports, so two servers on one host need names of their own.
SESSION_COOKIE_NAME, CSRF_COOKIE_NAME = f"gpufleet_session_{HOME_ID}", f"gpufleet_csrf_{HOME_ID}"
# For the same reason, the pages of jobs could read it.
CSRF_COOKIE_HTTPONLY = True

INSTALLED_APPS = [
    "fleet.server",
    "fleet.dashboard",
    "fleet.accounts",
    "fleet.inventory",
    "fleet.jobs",
    "fleet.adapters",
    "fleet.services",
    "fleet.diagnostics",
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
    "fleet.core.middleware.machines_skip_the_rest",
    "fleet.core.logs.log_requests",
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "fleet.core.middleware.content_security_policy",
    "fleet.core.middleware.readers_time_zone",
    "fleet.accounts.auth.only_our_own_login",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "fleet.accounts.audit.remember_address",
    "fleet.accounts.sso.sign_in_by_header",
    # Ahead of the CSRF check, which reads the body: an anonymous upload is refused unread.
    "fleet.accounts.auth.LoginRequired",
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
    DATABASES["default"] = _read(
        "DATABASE_URL", lambda url: dj_database_url.parse(url, engine="fleet.core.postgresql"), ""
    )
    DATABASES["default"]["OPTIONS"] = {
        "connect_timeout": 5,
        "tcp_user_timeout": 15_000,
        "keepalives_idle": 10,
        "keepalives_interval": 2,
        # A server that freezes while it holds the lock loses it before any node could look offline.
        "options": "-c idle_in_transaction_session_timeout=10s -c jit=off",
        **DATABASES["default"].get("OPTIONS", {}),
        "application_name": f"gpufleet {HOME_ID}",
        "server_side_binding": True,
        "prepare_threshold": 2,
        "pool": {"min_size": 2, "max_size": 30, "timeout": 5, "max_idle": 60, "reconnect_timeout": 1},
    }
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
AXES_LOCKOUT_PARAMETERS = ["username"]
# That, and the browsers' HSTS preload list, which is for a domain's owner to ask for.
SILENCED_SYSTEM_CHECKS = ["axes.W006", "security.W021"]
AXES_LOCKOUT_TEMPLATE = "accounts/locked.html"
AXES_RESET_ON_SUCCESS = AXES_DISABLE_ACCESS_LOG = True
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = AXES_VERBOSE = False
LOGIN_URL = LOGOUT_REDIRECT_URL = "login"
LOGIN_REDIRECT_URL = "fleet"

MEDIA_ROOT = HOME / "files"
STATIC_URL = "/static/"
_UPLOT = importlib.util.find_spec("uplot")
STATICFILES_DIRS = [("uplot", Path(_UPLOT.origin).parent / "static")] if _UPLOT and _UPLOT.origin else []
STATICFILES_DIRS.append(("termjs", Path(termjs.BASE_DIR)))
# Static files are served from the installed packages, so there is no collectstatic step.
WHITENOISE_USE_FINDERS = True
# fleet.core.body_limits limits each route before Django sees the request.
DATA_UPLOAD_MAX_MEMORY_SIZE = 32 * MIB

TIME_ZONE = "UTC"
USE_I18N = False
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "text": {"format": "%(asctime)s server: %(message)s", "datefmt": "%H:%M:%S"},
        "json": {"()": "fleet.core.logs.JsonFormatter"},
    },
    "handlers": {
        "console": {
            "class": "logging.StreamHandler",
            "formatter": _read("LOG_FORMAT", _one_of("text", "json"), "text"),
        }
    },
    "root": {"handlers": ["console"], "level": "WARNING"},
    "loggers": {
        "django": {"handlers": [], "level": "WARNING"},
        "django.request": {"level": "ERROR"},
        "axes": {"level": "ERROR"},
        "psycopg.pool": {"level": "ERROR"},
        "fleet": {"level": _read("LOG_LEVEL", _one_of("info", "warning", "error"), "warning").upper()},
    },
}
