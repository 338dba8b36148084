"""Runs a small training step on each card. A program of its own, as the worker itself never imports torch.

The arguments are the cards' UUIDs. It prints one JSON line on torch, then one for each card.
"""

import importlib
import json
import os
import signal
import sys
import warnings
from typing import Any

CARD_TIMEOUT_S = 120
# Someone else has the card, which says nothing about torch.
_BUSY = ("out of memory", "busy or unavailable", "alloc_failed")


def say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0].rstrip(".")


def train_one_step(torch: Any) -> None:
    weights = torch.ones(16, 16, device="cuda", requires_grad=True)
    (weights @ weights).sum().backward()
    if weights.grad.sum().item() != 2 * 16**3:
        raise RuntimeError("a product of matrices came out wrong")


def try_card(torch: Any, uuid: str) -> None:
    """Try a card in a fork: CUDA reads its list of cards once, and one error spoils it for good."""
    if pid := os.fork():
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            say(uuid=uuid, problem=f"it {'hangs' if status == -signal.SIGALRM else 'crashes'} on a kernel")
        return
    signal.alarm(CARD_TIMEOUT_S)
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    try:
        train_one_step(torch)
        say(uuid=uuid, problem="")
    except Exception as error:
        say(uuid=uuid, problem=first_line(error), busy=any(words in str(error).lower() for words in _BUSY))
    os._exit(0)


def main() -> None:
    warnings.simplefilter("ignore")
    try:
        torch = importlib.import_module("torch")
        say(torch=str(torch.__version__), cuda=torch.version.cuda or "")
    except Exception as error:
        return say(problem=first_line(error))
    for uuid in sys.argv[1:]:
        try_card(torch, uuid)
    return None


if __name__ == "__main__":
    main()
