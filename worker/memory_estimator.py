"""Answering the server's requests for an adapter's memory estimate, by running the trainer's estimator."""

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
from worker.host.accounts import account_for
from worker.kinds.base import trainer_command
from worker.launch import env_vars
from worker.settings import Settings

TIMEOUT_S = 300


class Estimator:
    def __init__(self, settings: Settings, on_answer: Callable[[], None]) -> None:
        self._settings, self._on_answer = settings, on_answer
        self._answers: dict[int, Answer] = {}
        self._thread: threading.Thread | None = None

    def answers(self) -> dict[int, Answer]:
        return dict(self._answers)

    def want(self, requests: list[EstimateRequest]) -> None:
        """Start on the unanswered requests, and drop the answers that the server no longer asks for."""
        for known in self.answers().keys() - {request.id for request in requests}:
            del self._answers[known]
        unanswered = [request for request in requests if request.id not in self._answers]
        if unanswered and not (self._thread and self._thread.is_alive()):
            first = unanswered[0]
            alike = [one for one in unanswered if (one.owner, one.env) == (first.owner, first.env)]
            self._thread = threading.Thread(target=self._answer, args=[alike], name="estimator", daemon=True)
            self._thread.start()

    def _answer(self, requests: list[EstimateRequest]) -> None:
        left, problem = list(requests), "The estimating process gave no answer."
        try:
            with self._start(requests[0]) as process:
                assert process.stdin and process.stdout
                timer = threading.Timer(TIMEOUT_S, process.kill)
                timer.daemon = True
                timer.start()
                with process.stdin:
                    json.dump([request.question.model_dump() for request in requests], process.stdin)
                for line in process.stdout:
                    with contextlib.suppress(ValueError):  # A library's own remarks.
                        answer = Answer.model_validate_json(line)
                        self._answers[left.pop(0).id] = answer
                        self._on_answer()
                timer.cancel()
        except (OSError, UserError) as error:
            problem = str(error)
        self._answers |= {request.id: Answer(error=problem) for request in left}
        self._on_answer()

    def _start(self, request: EstimateRequest) -> subprocess.Popen[str]:
        """Start the estimator at low priority, as the job's account, since it reads what the job names."""
        account = account_for(request.owner, self._settings)
        run_as: dict[str, Any] = {}
        if account:
            run_as = {"user": account.uid, "group": account.gid, "extra_groups": account.groups}
        process = subprocess.Popen(
            trainer_command("adapters.estimate"),
            env=env_vars.of_account(account) | request.env | {"CUDA_VISIBLE_DEVICES": ""},
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            errors="replace",
            **run_as,
        )
        os.setpriority(os.PRIO_PROCESS, process.pid, 5)
        return process
