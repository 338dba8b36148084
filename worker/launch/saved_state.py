"""Reading a launch's records after a restart. One that is damaged counts as missing."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from gpufleet import wire
from worker.supervisor.folder import LaunchFolder

M = TypeVar("M", bound=BaseModel)


def parsed(model: type[M], saved: object) -> M | None:
    try:
        return model.model_validate(saved) if saved else None
    except ValidationError:
        return None


def order_in(folder: LaunchFolder) -> wire.Order | None:
    return parsed(wire.Order, folder.read("order"))


def uid_in(folder: LaunchFolder) -> int | None:
    account = (folder.read("run") or {}).get("account")
    return account.get("uid") if isinstance(account, dict) else None


def ending_in(folder: LaunchFolder) -> dict[str, Any] | None:
    saved = folder.read("exit")
    return saved if parsed(wire.Ending, saved) else None


def stop_in(folder: LaunchFolder) -> dict[str, Any] | None:
    saved = folder.read("stop")
    return saved if parsed(wire.Ending, saved) else None
