"""Reading the cards through a child process that may hang or die at any moment."""

import contextlib
import json
import os
import select
import subprocess
import sys
import time
from typing import Any

from gpufleet.wire import CardReading
from worker.devices.base import Cards
from worker.devices.nvidia.numbering import name_for_cuda
from worker.devices.nvidia.nvml_child import RESET

# Without persistence mode, the driver takes seconds to wake its cards.
DRIVER_TIMEOUT_S = 20.0
CARD_TIMEOUT_S = 4.0
# A new child loads the library again, which is what shows a driver that was upgraded or repaired.
RENEW_S = 60.0
# A reset fails while any process has NVML open. So while a card needs one, NVML is closed between readings.
RESET_PAUSE_S = 10.0


class _NoAnswer(Exception):
    pass


class _Child:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "worker.devices.nvidia.nvml_child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self.started_s = time.monotonic()
        self._buffer = b""

    def request(self, skipped: list[int]) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(skipped).encode() + b"\n")

    def answer(self, timeout_s: float) -> Any:
        assert self.process.stdout
        while b"\n" not in self._buffer:
            if not select.select([self.process.stdout], [], [], timeout_s)[0]:
                raise _NoAnswer("hangs")
            if not (data := os.read(self.process.stdout.fileno(), 65536)):
                raise _NoAnswer("crashes")
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        return json.loads(line)

    def close(self) -> None:
        """Kill the child, and wait only briefly: a process stuck in the driver can't be killed."""
        self.process.kill()
        for pipe in (self.process.stdin, self.process.stdout):
            assert pipe
            pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.2)


class Nvml:
    def __init__(self, card_timeout_s: float = CARD_TIMEOUT_S) -> None:
        self._card_timeout_s = card_timeout_s
        self._child: _Child | None = None
        self._broken: dict[int, tuple[str, float]] = {}
        self._paused: tuple[Cards, float] | None = None

    def read(self) -> Cards:
        now = time.monotonic()
        if self._paused and now < self._paused[1]:
            return self._paused[0]
        self._broken = {index: entry for index, entry in self._broken.items() if now < entry[1]}
        # The old child stays until the new one has answered, or the driver would power down in between.
        old = self._child if self._child and now > self._child.started_s + RENEW_S else None
        if old:
            self._child = None
        while (result := self._try()) is None:
            self.close()
        if old:
            old.close()
        if not result.cards:
            self.close()
            self._paused = (result, time.monotonic() + (RENEW_S / 4 if result.problem else RENEW_S))
        elif any(RESET in card.problem for card in result.cards):
            self.close()
            self._paused = (result, time.monotonic() + RESET_PAUSE_S)
        return result

    def _try(self) -> Cards | None:
        """Read the cards once. Return None if one hung or crashed the child; the next try skips that card."""
        child = self._child = self._child or _Child()
        child.request(list(self._broken))
        try:
            driver = child.answer(DRIVER_TIMEOUT_S)
        except _NoAnswer as how:
            return Cards(None, problem=f"The NVIDIA driver {how} when asked for its cards. Check nvidia-smi.")
        if "problem" in driver:
            return Cards(None, problem=driver["problem"])
        cards: list[CardReading] = []
        slice_index = driver["count"]
        for index in range(driver["count"]):
            if index in self._broken:
                cards.append(
                    CardReading(
                        uuid="", index=index, problem=self._broken[index][0], is_counted_by_cuda=False
                    )
                )
                continue
            try:
                readings = child.answer(self._card_timeout_s)
            except _NoAnswer as how:
                problem = f"the driver {how} when asked about it; {RESET}"
                self._broken[index] = (problem, time.monotonic() + 5 * RENEW_S)
                return None
            for reading in readings:
                # Slices are numbered after the cards, which keep the indices that nvidia-smi shows.
                is_slice = "mig_parent" in reading
                cards.append(CardReading(**reading, index=slice_index if is_slice else index))
                slice_index += is_slice
        return Cards(name_for_cuda(cards), driver.get("driver", ""))

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None
