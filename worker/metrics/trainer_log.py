"""Reading the lines that Hugging Face's Trainer prints, such as `{'loss': '1.9', 'epoch': '0.5'}`.

They hold no step. But to print one, tqdm blanks its bar and then draws it again, with the step in it.
"""

import ast
import contextlib
import re
from dataclasses import dataclass, field

Point = dict[str, float]
MOST_WAITING = 100
_TOKEN = re.compile(
    rb"(?P<line>\{'[^{}\r\n]{1,8000}\})"
    # Where output and errors came by two pipes, the line may stand before the blank's last \r.
    rb"|(?P<blank>\r {10,}(?=\r|\{'))"
    # A bar that has no label, and is not drawn below another.
    rb"|\r(?:\d+: )? *\d+%\|[^|\r\n]*\| *(?P<step>\d{1,12})/\d+ \[(?![^\r\n]*\x1b\[A)"
)


@dataclass
class TrainerLog:
    has_bar: bool = False
    is_blanked: bool = False
    waiting: list[Point] = field(default_factory=list)
    """Points whose step is yet to be drawn."""

    def read(self, text: bytes, is_end: bool) -> list[Point]:
        """Return the points that are complete with this further part of the log."""
        found = []
        # Most logs have no such line, and then only the bar's last state matters.
        start = 0 if self.waiting or b"{'" in text else max(0, len(text) - 4096)
        for token in _TOKEN.finditer(text, start):
            if token["blank"]:
                self.is_blanked = True
            elif token["step"]:
                if self.is_blanked and self.waiting:
                    found.append({"step": int(token["step"]), **self.waiting.pop(0)})
                self.has_bar, self.is_blanked = True, False
            elif point := _point_in(token["line"]):
                self.waiting.append(point)
                if not self.has_bar or len(self.waiting) > MOST_WAITING:
                    found.append(self.waiting.pop(0))
        if is_end:
            found, self.waiting = found + self.waiting, []
        return found


def _point_in(line: bytes) -> Point:
    text = re.sub(r"(?<=: )(-?(?:nan|inf))\b", r"'\1'", line.decode(errors="replace"))
    try:
        logged = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return {}
    point: Point = {}
    for name, value in logged.items() if isinstance(logged, dict) and "epoch" in logged else ():
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            point[str(name)] = value if type(value) is int else float(value)
    return point
