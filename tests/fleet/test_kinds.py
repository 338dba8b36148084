"""Shared code asks a kind what it can do, and never what it is."""

import ast
from pathlib import Path

import fleet
from fleet.jobs.kind import KINDS, JobKind, kind_named

TOP = Path(fleet.__file__).parent
# The kinds themselves, the app of fine-tunes, and the form's tabs.
OF_KINDS = ("kinds/", "adapters/", "dashboard/tabs.py")


def test_every_kind_that_a_spec_may_have_is_a_module():
    assert {path.stem for path in (TOP / "kinds").glob("[a-z]*.py")} == set(KINDS)
    assert all(isinstance(kind_named(name), JobKind) for name in KINDS)


def test_shared_code_compares_nothing_with_a_kinds_name():
    found = [
        f"{path.relative_to(TOP)}:{node.lineno}"
        for path in TOP.rglob("*.py")
        if not str(path.relative_to(TOP)).startswith(OF_KINDS) and "migrations" not in path.parts
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare)
        or (isinstance(node, ast.keyword) and (node.arg or "").endswith("kind"))
        if any(isinstance(one, ast.Constant) and one.value in KINDS for one in ast.walk(node))
    ]
    assert found == []
