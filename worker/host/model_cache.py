"""Which base models this host's Hugging Face caches hold."""

import contextlib
from pathlib import Path

from gpufleet.errors import UserError
from worker.host.accounts import look_up
from worker.launch import env_vars
from worker.settings import Settings

MOST = 1000


def cached(settings: Settings) -> list[str]:
    found = set()
    for name in {settings.run_as, *settings.user_map.values()}:
        with contextlib.suppress(OSError, UserError):
            for model in _cache_of(env_vars.of_account(look_up(name) if name else None)).glob("models--*"):
                # A memory estimate leaves a folder too, with the config alone.
                if any(path.suffix in (".safetensors", ".bin") for path in model.glob("snapshots/*/*")):
                    found.add(model.name.removeprefix("models--").replace("--", "/"))
    return sorted(found)[:MOST]


def _cache_of(env: dict[str, str]) -> Path:
    caches = env.get("XDG_CACHE_HOME") or Path(env.get("HOME", "/"), ".cache")
    return Path(env.get("HF_HUB_CACHE") or Path(env.get("HF_HOME") or Path(caches, "huggingface"), "hub"))
