"""Keeping a bash script in its environment: through its profile, and its lines that activate one.

On a cluster those lines find what lies on the shared disk. Here they may find nothing, and bash would go on
with another Python.
"""

import re
from pathlib import Path

from gpufleet import sweeps

PRELUDE = Path(__file__).with_name("prelude.bash")
_SOURCE, _REST = r"(?m)^([ \t]*)(?:source|\.)[ \t]+", r"((?:[ \t]+[^\s#;&|<>]+)*)(?=[ \t]*(?:$|;|&&| #))"
_REWRITES = (
    (rf"(?m)^([ \t]*)(conda|mamba|micromamba|source)[ \t]+activate\b{_REST}", r"\1_gpufleet_activate \2\3"),
    (
        rf"""{_SOURCE}(\S*/(?:activate|conda\.sh|mamba\.sh)["']?){_REST}""",
        r"\1if _gpufleet_has \2; then . \2\3; fi",
    ),
    (rf"""{_SOURCE}(\S*(?:bashrc|profile)["']?){_REST}""", r"\1{ . \2\3; _gpufleet_restore_path; }"),
)


def adapted(script: str, path: Path) -> tuple[str, list[str]]:
    """Return the script as it is to be saved at `path`, and the command line that runs it."""
    interpreter = sweeps.interpreter_of(script) or ["bash"]
    if not re.search(r"\bbash\b", " ".join(interpreter)):
        return script, [*interpreter, str(path)]
    # A here-document may be a script for another shell, which has none of the prelude's functions.
    own, *rest = re.split(r"(?<!<)(?=<<[^<])", script, maxsplit=1)
    for pattern, replacement in _REWRITES:
        own = re.sub(pattern, replacement, own)
    return "".join([own, *rest]), [*interpreter, "-c", '. "$1"; shift; . "$0"', str(path), str(PRELUDE)]
