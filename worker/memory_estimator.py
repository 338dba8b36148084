"""Answering the server's questions about an adapter's memory. The trainer does it, as a program."""

import contextlib
import json
import os
import subprocess
import threading
from collections.abc import Callable
from typing import Any

from gpufleet.errors import UserError
from gpufleet.trainer_config import Answer
from gpufleet.wire import EstimateRequest
from worker import programs
from worker.host.accounts import account_for
from worker.launch import env_vars
from worker.settings import Settings

PATIENCE_S = 300


class Estimator:
    def __init__(self, settings: Settings, on_answer: Callable[[], None]) -> None:
        self._settings, self._on_answer = settings, on_answer
        self._answers: dict[int, Answer] = {}
        self._thread: threading.Thread | None = None

    def answers(self) -> dict[int, Answer]:
        return dict(self._answers)

    def want(self, estimate_requests: list[EstimateRequest]) -> None:
        """An answer is kept for as long as the server goes on asking."""
        for known in self.answers().keys() - {estimate_request.id for estimate_request in estimate_requests}:
            del self._answers[known]
        unanswered = [
            estimate_request
            for estimate_request in estimate_requests
            if estimate_request.id not in self._answers
        ]
        if unanswered and not (self._thread and self._thread.is_alive()):
            first = unanswered[0]
            alike = [one for one in unanswered if (one.owner, one.env) == (first.owner, first.env)]
            self._thread = threading.Thread(target=self._answer, args=[alike], name="estimator", daemon=True)
            self._thread.start()

    def _answer(self, estimate_requests: list[EstimateRequest]) -> None:
        left, trouble = list(estimate_requests), "The estimating process gave no answer."
        try:
            with self._start(estimate_requests[0]) as process:
                assert process.stdin and process.stdout
                timer = threading.Timer(PATIENCE_S, process.kill)
                timer.daemon = True
                timer.start()
                with process.stdin:
                    json.dump(
                        [estimate_request.question.model_dump() for estimate_request in estimate_requests],
                        process.stdin,
                    )
                for line in process.stdout:
                    with contextlib.suppress(ValueError):  # A library's own remarks.
                        answer = Answer.model_validate_json(line)
                        self._answers[left.pop(0).id] = answer
                        self._on_answer()
                timer.cancel()
        except (OSError, UserError) as error:
            trouble = str(error)
        self._answers |= {estimate_request.id: Answer(error=trouble) for estimate_request in left}
        self._on_answer()

    def _start(self, estimate_request: EstimateRequest) -> subprocess.Popen[str]:
        """As the job's own account, since it reads what the job names; and behind the jobs that run."""
        account = account_for(estimate_request.owner, self._settings)
        as_whom: dict[str, Any] = {}
        if account:
            as_whom = {"user": account.uid, "group": account.gid, "extra_groups": account.groups}
        process = subprocess.Popen(
            programs.trainer("adapters.estimate"),
            env=env_vars.of_account(account) | estimate_request.env | {"CUDA_VISIBLE_DEVICES": ""},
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
