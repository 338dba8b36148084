"""A program on a real pseudo-terminal, with its screen as a terminal emulator draws it."""

import contextlib
import re

import pexpect
import pyte

from tests.support.waiting import until


class Terminal:
    def __init__(self, argv, env, rows=24, columns=100):
        words = list(map(str, argv))
        env = env | {"TERM": "xterm-256color"}
        self.program = pexpect.spawn(words[0], words[1:], env=env, dimensions=(rows, columns))
        self.program.delaybeforesend = None
        self.screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self.screen)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.program.close(force=True)

    @property
    def text(self):
        with contextlib.suppress(pexpect.TIMEOUT, pexpect.EOF):
            while True:
                self._stream.feed(self.program.read_nonblocking(65536, timeout=0))
        return "\n".join(line.rstrip() for line in self.screen.display)

    def type(self, keys):
        self.program.send(keys)

    def shows(self, pattern):
        return until(
            lambda: re.search(pattern, self.text, re.MULTILINE), lambda: f"{pattern} in:\n{self.text}"
        )

    def resize(self, rows, columns):
        self.screen.resize(rows, columns)
        self.program.setwinsize(rows, columns)

    def exit_status(self):
        until(lambda: self.text is not None and not self.program.isalive(), lambda: f"its exit:\n{self.text}")
        return self.program.exitstatus
