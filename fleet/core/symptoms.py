"""Signs of trouble that one server process sees, and all must know of. They work on a full disk."""

import contextlib
import os
import time
from typing import Literal, get_args

from django.conf import settings

Symptom = Literal["threads-stuck", "database-full"]
LASTS_S = 5


def set_up() -> None:
    for symptom in get_args(Symptom):
        with contextlib.suppress(OSError):
            (settings.HOME / f"{symptom}.seen").touch()
            os.utime(settings.HOME / f"{symptom}.seen", (0, 0))


def note(symptom: Symptom) -> None:
    with contextlib.suppress(OSError):
        os.utime(settings.HOME / f"{symptom}.seen", (time.time(), time.time()))


def is_present(symptom: Symptom) -> bool:
    try:
        return abs(time.time() - (settings.HOME / f"{symptom}.seen").stat().st_mtime) < LASTS_S
    except OSError:
        return False
