"""Reading text files as people really save them."""

import json
import math
import re
from itertools import chain
from typing import Any

import yaml

from gpufleet.errors import UserError
from gpufleet.units import MIB

MAX_EXPANDED_BYTES = 16 * MIB


def decode(raw: bytes) -> str:
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"line {line} is not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


class _Loader(yaml.SafeLoader):
    """Leaves every scalar but null as it was typed.

    YAML 1.1 would read 1e-4 as text, `no` as false, 010 as 8 and 1:30:00 as 5400. The models that
    take the result know each field's type, so they do the converting.
    """

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        if _expanded_size(node, {}) > min(MAX_EXPANDED_BYTES, MIB + 200 * node.end_mark.index):
            raise UserError(
                "its aliases (*name) expand to over 1 MiB and 200 times the file's size, or to over "
                f"{MAX_EXPANDED_BYTES // MIB} MiB; write the values out, or use fewer aliases within aliases"
            )
        return super().construct_document(node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _unique([(key.value, key.start_mark.line + 1) for key, _ in node.value], with_lines=True)
        return node


def _expanded_size(node: yaml.Node, known: dict[yaml.Node, float]) -> float:
    """Return about how many bytes a node would take with its aliases written out."""
    if isinstance(node, yaml.ScalarNode):
        return len(node.value) + 4
    if node not in known:
        known[node] = math.inf  # For one that holds itself.
        parts = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[node] = 4 + sum(_expanded_size(part, known) for part in parts)
    return known[node]


def _unique(pairs: list[tuple[Any, Any]], with_lines: bool = False) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if str(key) in found:
            where = f"line {value}: " if with_lines else ""
            raise UserError(f"{where}the key {key!r:.60} stands twice; keep one")
        found[str(key)] = value
    return found


def _with_plain_spaces(key: re.Match[str]) -> str:
    return key[0].replace("\u00a0", " ")


def load_document(text: str) -> Any:
    """Parse a JSON or YAML document, also as copied from a web page or a chat."""
    text = re.sub(r"\A\s*```\w*$|^```\s*\Z", "", text, flags=re.MULTILINE)
    text = re.sub(r"^([ \u00a0-]*\w+:)[ \u00a0]", _with_plain_spaces, text, flags=re.MULTILINE)
    try:
        try:
            return json.loads(text, object_pairs_hook=_unique)
        except ValueError:
            return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "indent with spaces, not tabs" if "'\\t'" in str(error) else "check indentation and quotes"
        raise UserError(f"line {line} is not valid YAML or JSON ({error.problem}); {advice}") from None
    except (yaml.YAMLError, ValueError):
        raise UserError("this is not YAML or JSON text; check that it is the right file") from None
    except RecursionError:
        raise UserError("the document is nested too deeply; check that it is the right file") from None


def plain_key(key: object) -> str:
    """Normalise a key, so that `Time Limit`, `time-limit` and `TIME_LIMIT` are all `time_limit`."""
    return "_".join(str(key).lower().replace("-", " ").split())


def with_plain_keys(data: Any) -> Any:
    return _unique([(plain_key(k), v) for k, v in data.items()]) if isinstance(data, dict) else data
