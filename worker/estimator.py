"""Answering the server's questions about an adapter's memory. The trainer does it, as a program."""

import contextlib
import json
import os
import subprocess
import threading
from collections.abc import Callable
from typing import Any

from gpufleet.errors import UserError
from gpufleet.tickets import Answer
from gpufleet.wire import Inquiry
from worker import environment, programs
from worker.accounts import account_for
from worker.settings import Settings

PATIENCE_S = 300


class Estimator:
    def __init__(self, settings: Settings, on_answer: Callable[[], None]) -> None:
        self._settings, self._on_answer = settings, on_answer
        self._answers: dict[int, Answer] = {}
        self._thread: threading.Thread | None = None

    def answers(self) -> dict[int, Answer]:
        return dict(self._answers)

    def want(self, inquiries: list[Inquiry]) -> None:
        """An answer is kept for as long as the server goes on asking."""
        for known in self.answers().keys() - {inquiry.id for inquiry in inquiries}:
            del self._answers[known]
        unanswered = [inquiry for inquiry in inquiries if inquiry.id not in self._answers]
        if unanswered and not (self._thread and self._thread.is_alive()):
            first = unanswered[0]
            alike = [one for one in unanswered if (one.owner, one.env) == (first.owner, first.env)]
            self._thread = threading.Thread(target=self._answer, args=[alike], name="estimator", daemon=True)
            self._thread.start()

    def _answer(self, inquiries: list[Inquiry]) -> None:
        left, trouble = list(inquiries), "The estimating process gave no answer."
        try:
            with self._start(inquiries[0]) as process:
                assert process.stdin and process.stdout
                timer = threading.Timer(PATIENCE_S, process.kill)
                timer.daemon = True
                timer.start()
                with process.stdin:
                    json.dump([inquiry.question.model_dump() for inquiry in inquiries], process.stdin)
                for line in process.stdout:
                    with contextlib.suppress(ValueError):  # A library's own remarks.
                        answer = Answer.model_validate_json(line)
                        self._answers[left.pop(0).id] = answer
                        self._on_answer()
                timer.cancel()
        except (OSError, UserError) as error:
            trouble = str(error)
        self._answers |= {inquiry.id: Answer(error=trouble) for inquiry in left}
        self._on_answer()

    def _start(self, inquiry: Inquiry) -> subprocess.Popen[str]:
        """As the job's own account, since it reads what the job names; and behind the jobs that run."""
        account = account_for(inquiry.owner, self._settings)
        as_whom: dict[str, Any] = {}
        if account:
            as_whom = {"user": account.uid, "group": account.gid, "extra_groups": account.groups}
        process = subprocess.Popen(
            programs.trainer("adapters.estimate"),
            env=environment.of_account(account) | inquiry.env | {"CUDA_VISIBLE_DEVICES": ""},
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            errors="replace",
            **as_whom,
        )
        os.setpriority(os.PRIO_PROCESS, process.pid, 5)
        return process
