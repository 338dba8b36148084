"""Uploads a downloaded adapter to the Hugging Face Hub, with the person's own login."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

import httpx2
import yaml

from gpufleet.errors import UserError

CONFIG, WEIGHTS, SUMMARY, CARD = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "training.json",
    "README.md",
)
# Nothing else is sent: a job may leave anything among its outputs, and so may a person in the folder.
PUBLISHED = (
    *(CONFIG, WEIGHTS, SUMMARY, CARD, "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"),
    *("tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
)
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FRONT_MATTER = re.compile(r"\A---\n(.*?\n)---\n", re.DOTALL)
# The remarks name the data's files, and may quote its rows.
_REMARKS = re.compile(r"^data_remarks:.*\n(?:(?:[- ].*)?\n)*", re.MULTILINE)


def push(folder: Path, repo: str, *, private: bool = True) -> str:
    """Upload the adapter in `folder` as one commit, and return its repository's URL.

    The repository is created if need be. One that exists must already be as private as is asked for.
    """
    try:
        import huggingface_hub as hub
        from huggingface_hub import errors
    except ImportError:
        raise UserError("Pushing to the Hub needs its client. Run `pip install huggingface_hub`.") from None
    files = published_files(folder)
    if not hub.get_token():
        raise UserError(f"You are not logged in to the Hub. {_LOG_IN}")
    api = hub.HfApi()
    try:
        url = api.create_repo(repo, private=private, exist_ok=True)
        found = api.model_info(url.repo_id)
        _check_visibility(url.repo_id, bool(found.private), private)
        there = {sibling.rfilename for sibling in found.siblings or ()}
        # An earlier adapter's chat template would otherwise be taken for this one's.
        stale = there.intersection(PUBLISHED) - files.keys() - {CARD} if CONFIG in there else set()
        changes: list[Any] = [hub.CommitOperationAdd(name, content) for name, content in files.items()]
        changes += [hub.CommitOperationDelete(name) for name in sorted(stale)]
        api.create_commit(url.repo_id, changes, commit_message="Upload an adapter trained with gpufleet")
    except errors.HFValidationError:
        raise UserError(
            f"{repo!r} is not a repository's name. Write it as OWNER/NAME, in letters, digits, - _ and dots."
        ) from None
    except errors.HfHubHTTPError as error:
        raise UserError(_refusal(repo, error.response.status_code, error.server_message)) from None
    except (httpx2.TransportError, OSError) as error:
        raise UserError(
            f"Can't reach the Hub at {api.endpoint} ({error}). Check the network, HF_ENDPOINT and "
            "HF_HUB_OFFLINE, then push again."
        ) from None
    except (ValueError, RuntimeError) as error:
        raise UserError(f"The upload to {repo} failed: {error}\nMend that, then push again.") from None
    return str(url)


def published_files(folder: Path) -> dict[str, Path | bytes]:
    """Return what is sent, by name. It has no path of a local base model, and no remarks on the data."""
    files: dict[str, Path | bytes] = {name: folder / name for name in PUBLISHED if (folder / name).is_file()}
    if missing := [name for name in (CONFIG, WEIGHTS) if name not in files]:
        raise UserError(f"{folder} has no {missing[0]}. Give the folder of a downloaded adapter.")
    try:
        base = json.loads((folder / CONFIG).read_bytes())["base_model_name_or_path"]
        shown = base if _HUB_NAME.fullmatch(base) else PurePosixPath(base).name
        for name in files.keys() & {CONFIG, SUMMARY, "tokenizer_config.json"}:
            fields = json.loads((folder / name).read_bytes())
            kept = {
                key: shown if one == base else one for key, one in fields.items() if key != "data_remarks"
            }
            files[name] = f"{json.dumps(kept, indent=2)}\n".encode()
        if CARD in files:
            files[CARD] = _card((folder / CARD).read_text(encoding="utf-8"), base, shown).encode()
    except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"Can't read the adapter in {folder} ({error!r}). Download it again.") from None
    return files


def _card(text: str, base: str, shown: str) -> str:
    text = _REMARKS.sub("", text)
    if shown == base:
        return text
    # The Hub refuses a card whose base_model is not one of its own models.
    if front := _FRONT_MATTER.match(text):
        about = {key: value for key, value in yaml.safe_load(front[1]).items() if value != base}
        text = f"---\n{yaml.safe_dump(about)}---\n{text[front.end() :]}"
    # YAML may fold a long path at its spaces.
    return re.sub(r"\s+".join(map(re.escape, base.split())), lambda _: shown, text)


def _check_visibility(repo: str, is_private: bool, wants_private: bool) -> None:
    if is_private != wants_private:
        has, wanted = ("private", "public") if is_private else ("public", "private")
        raise UserError(
            f"{repo} exists and is {has}, so nothing was sent. Push it as {has}, make it {wanted} in its "
            "settings on the Hub, or choose another name."
        )


def _refusal(repo: str, status: int, said: str | None) -> str:
    if status == 401:
        return f"The Hub does not accept your token. {_LOG_IN}"
    if status == 403:
        return (
            f"Your token may not write to {repo} ({said or 'forbidden'}). Check the owner's name. {_LOG_IN}"
        )
    remedy = "Try again later." if status == 429 or status >= 500 else "Check the name and the files."
    return f"The Hub answered {status} for {repo} ({said or 'no reason given'}). {remedy}"
