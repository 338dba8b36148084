"""The head of a command: the part that says which program runs, without launchers or arguments."""

import re
import shlex
from collections.abc import Sequence
from functools import lru_cache

_PYTHON = re.compile(r"(python|pypy|ipython)[\d.]*(\.exe)?")
_SHELLS = frozenset({"sh", "bash", "zsh", "dash", "ksh"})
_INTERPRETERS = frozenset({"Rscript", "julia", "node", "perl", "ruby"})
_SCRIPT = re.compile(r"[^=\s]+\.(py|sh|ipynb|R|jl)")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
_LAUNCHER_MODULES = frozenset(
    {"torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch", "cProfile", "pdb"}
)
_SCRIPT_LAUNCHERS = frozenset({"torchrun", "deepspeed", "accelerate"})
_RUNNERS = frozenset({"uv", "poetry", "pipenv", "pdm", "hatch", "pixi", "conda", "mamba", "micromamba"})
_WRAPPERS = frozenset(
    {"env", "nice", "nohup", "time", "timeout", "exec", "stdbuf", "taskset", "numactl", "ionice", "uvx"}
    | {"srun", "mpirun", "mpiexec", "horovodrun", "xvfb-run"}
)
_TAKES_VALUE = frozenset(
    {"-n", "-p", "-u", "-H", "-x", "-e", "--name", "--prefix", "--with", "--python", "--extra", "--group"}
    | {"--project", "--directory", "--env-file", "--from", "--host", "--hostfile", "--with-requirements"}
)
_SET_UP_COMMANDS = frozenset(
    {"cd", "export", "source", ".", "set", "echo", "mkdir", "module", "ulimit", "unset", "pip", "pip3"}
    | {"cp", "mv", "rm", "ls", "cat", "tee", "nvidia-smi", "git", "true", "wait", "touch", "date"}
)
_MAX_DEPTH = 8


def command_head(command: str | Sequence[str]) -> str:
    """Return the script or module that a command runs.

    `/usr/bin/python3 -u /abs/run.py --seed 0` and `torchrun --nnodes 2 run.py` both give "run.py".
    """
    return _cached_head(command if isinstance(command, str) else tuple(command))


@lru_cache(maxsize=4096)
def _cached_head(command: str | tuple[str, ...]) -> str:
    return _script_head(command, 0) if isinstance(command, str) else _head(list(command), 0)


def _script_head(script: str, depth: int) -> str:
    """Return the head of a shell script's last command that is not set-up."""
    commands = [words for words in _split(script) if words]
    heads = [_head(words, depth + 1) for words in commands if words[1:2] != ["activate"]]
    working = [head for head in heads if head.strip() and head.split()[0] not in _SET_UP_COMMANDS]
    scripts = [head for head in working if _SCRIPT.fullmatch(head)]
    return (scripts or working or heads or [""])[-1]


def _split(script: str) -> list[list[str]]:
    """Split a shell script into commands, each without its pipes and redirections."""
    lexer = shlex.shlex(script.replace("\\\n", " "), posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        tokens = list(lexer)
    except ValueError:
        tokens = script.split()
    commands: list[list[str]] = [[]]
    skipping = False
    for token in tokens:
        if token and token != "|" and not token.strip("();|&\n"):
            commands.append([])
            skipping = False
        elif (token and not token.strip("<>|&")) or token.startswith("#"):
            skipping = True
        elif not skipping:
            commands[-1].append(token)
    return commands


def _head(words: list[str], depth: int) -> str:
    while words and _ASSIGNMENT.fullmatch(words[0]):
        words = words[1:]
    if not words:
        return ""
    program, rest = _basename(words[0]), words[1:]
    if depth > _MAX_DEPTH:
        return program
    if program in _SHELLS:
        return _shell_head(rest, depth) or program
    if _PYTHON.fullmatch(program):
        return _python_head(rest) or "python"
    if program in _SCRIPT_LAUNCHERS or program in _INTERPRETERS:
        return _launched(rest) or program
    if program in _RUNNERS and "run" in rest:
        inner = rest[rest.index("run") + 1 :]
        module = _python_head(inner) if inner[:1] == ["-m"] else ""
        return module or _head(_after_options(inner), depth + 1) or program
    if program in _WRAPPERS:
        return _head(_after_options(rest), depth + 1) or program
    has_subcommand = rest and not _SCRIPT.fullmatch(program) and re.fullmatch(r"[A-Za-z][\w./-]*", rest[0])
    return f"{program} {rest[0]}" if has_subcommand else program


def _shell_head(args: list[str], depth: int) -> str:
    for at, word in enumerate(args):
        if re.fullmatch(r"-[a-z]*c[a-z]*", word) and at + 1 < len(args):
            return _script_head(args[at + 1], depth)
        if not word.startswith("-") and not (at and re.fullmatch(r"-[a-z]*o", args[at - 1])):
            return _basename(word)
    return ""


def _python_head(args: list[str]) -> str:
    for at, word in enumerate(args):
        value = args[at + 1] if at + 1 < len(args) else ""
        if re.fullmatch(r"-[uBOsI]*m", word):
            return (_launched(args[at + 2 :]) or value) if value in _LAUNCHER_MODULES else value
        if re.fullmatch(r"-[uBOsI]*c", word):
            return "python -c " + re.sub(r"\d+(\.\d+)?", "N", " ".join(value.split()))[:60]
        if not word.startswith("-") and not (at and args[at - 1] in ("-W", "-X")):
            return _basename(word)
    return ""


def _launched(args: list[str]) -> str:
    """Find the script or module among a launcher's arguments, whose options are too many to list."""
    for at, word in enumerate(args):
        if word in ("-m", "--module", "--no-python", "--no_python"):
            return _basename(next(iter(_after_options(args[at + 1 :])), ""))
        if _SCRIPT.fullmatch(word):
            return _basename(word)
    return ""


def _after_options(args: list[str]) -> list[str]:
    for at, word in enumerate(args):
        is_value = bool(at and args[at - 1] in _TAKES_VALUE) or re.fullmatch(r"\d[\d.,-]*[smhd]?", word)
        if not word.startswith("-") and not is_value:
            return args[at:]
    return []


def _basename(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]
