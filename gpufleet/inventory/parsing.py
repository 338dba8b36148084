"""Reading an inventory file. YAML, JSON and CSV are told apart by content."""

import csv
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from pydantic import ValidationError

from gpufleet import tables, textfiles
from gpufleet.errors import InvalidInput, UserError
from gpufleet.inventory.schema import MOST_CARDS, CardEntry, NodeEntry, plain_notes
from gpufleet.units import MIB

MAX_BYTES = 4 * MIB
MAX_NODES = 5000
MAX_PROBLEMS = 200
_ALIASES = {
    "node": "name",
    "cpu_cores": "cpus",
    "slots": "max_adapters",
    "address": "host",
    "hostname": "host",
    "gpu_count": "gpus",
    "job_slots": "max_adapters",
    "lending_hours": "hours",
    "timezone": "time_zone",
}
# In a table, these columns describe each of the row's cards.
_CARD_COLUMNS = {
    "gpu_type": "type",
    **{key: key for key in CardEntry.model_fields if key not in ("type", "uuid")},
}
# Other tools connect to their nodes. Our workers connect outward, so these are only kept as notes.
_NOTED = ("transport", "user")
_COLUMNS = {*NodeEntry.model_fields, *_CARD_COLUMNS, *_NOTED, "gpu_uuids"}
_EMPTY = ("", "-", "n/a", "na", "#n/a", "null", "nan", "\u2014")
_TOTALS = ("total", "totals", "sum")
# Other columns of a lab's spreadsheet, such as `power` and `phone`, look like misspellings of these.
_COMMON_WORDS = ("owner?", "hours?", "time_zone?")
# Any text is a value of these, so a table needs a word that clears them.
_FREE_TEXT = ("host", "notes")
_YAML_OR_JSON = re.compile(r"""\A\s*[\[{]|^["']?nodes["']?\s*:""", re.IGNORECASE | re.MULTILINE)

_Rows = list[tuple[str, Any]]


@dataclass
class Inventory:
    entries: dict[str, NodeEntry] = field(default_factory=dict)
    """By where each stands in the file, such as "row 3"."""
    notes: list[str] = field(default_factory=list)
    blanks: dict[str, list[str]] = field(default_factory=dict)
    """By entry, its keys that stand in the file without a value."""
    noted: dict[str, list[str]] = field(default_factory=dict)
    """By entry, lines for its node's notes, made of other tools' keys."""
    one_slot: set[str] = field(default_factory=set)
    """The entries in a cluster file's shape. A new node there runs one job at a time unless it says more."""


def read_inventory(raw: bytes, stored_notes: Mapping[str, str] | None = None) -> Inventory:
    """Parse an inventory file, or raise `InvalidInput` with every problem, each by row or node.

    `stored_notes` are by lower-case name. Notes that equal those are no change, however long they are.
    """
    if len(raw) > MAX_BYTES:
        raise InvalidInput(("file", "is over 4 MiB; split it"))
    if raw.startswith(tables.WORKBOOK_SIGNATURES):
        raise InvalidInput(("file", "is a workbook; save it as CSV"))
    inventory = Inventory()
    try:
        text = textfiles.decode(raw)
    except UserError:
        text = textfiles.decode(raw.decode("cp1252", errors="replace").encode())
        inventory.notes.append(
            "The file is not UTF-8, so it was read as Windows-1252. Check its accented letters."
        )
    # A table's notes may hold a line that looks like YAML, but only below its header.
    header = tables.find_header(_YAML_OR_JSON.split(text, 1)[0], _is_header, most_chars=5000)
    rows = _table_rows(text, header, inventory.notes) if header else _document_rows(text, inventory)
    if not rows:
        raise InvalidInput(("file", "has no nodes; list at least one"))
    if len(rows) > MAX_NODES:
        raise InvalidInput(("file", f"has over {MAX_NODES} nodes; split it"))
    problems: list[tuple[str, str]] = []
    seen: dict[str, str] = {}
    for where, row in rows:
        if isinstance(row, dict):
            inventory.blanks[where] = [key for key, value in row.items() if value is None]
            inventory.noted[where] = _take_noted(row, stored_notes or {})
        try:
            inventory.entries[where] = _entry(row)
        except InvalidInput as error:
            problems += [(where, f"{key}: {what}" if key else what) for key, what in error.problems]
        problems += [(where, what) for what in _repeats(row, where, seen)]
    if problems:
        raise InvalidInput(*problems[:MAX_PROBLEMS])
    return inventory


def _key(text: object) -> str:
    """Normalise a column's name, so that `RAM (MB)` is `ram_mb`."""
    key = textfiles.plain_key(re.sub(r"[()\[\]]", " ", str(text))).replace("_mib", "_mb")
    return _ALIASES.get(key, key)


def _keys_of(header: tables.Header) -> list[str]:
    return [_key(cell.replace("\0", "")) for cell in header.cells]


def _is_header(header: tables.Header) -> bool:
    """Tell whether a line has `name` beside another of our columns, or is that one column alone."""
    known = [key for key in _keys_of(header) if key in _COLUMNS]
    if header.text.lstrip().startswith("# ") and header.cells[0].strip() != "#":  # A comment.
        return False
    return "name" in known and (len(known) > 1 or set(tables.DELIMITERS).isdisjoint(header.text))


def _check_columns(keys: list[str], where: str, notes: list[str]) -> None:
    """Refuse a repeated or misspelt column, and note any other that is unknown."""
    tables.refuse_repeated_columns(keys, where)
    for key in (key for key in keys if key and key not in _COLUMNS):
        advice = NodeEntry.advice_for(key) if key not in ("vram", "vram_gb") else "did you mean vram_mb?"
        if advice.endswith(_COMMON_WORDS):
            notes.append(f"The column {key!r:.60} is not one of ours, and was left out; {advice}")
            continue
        if advice.startswith("did you mean") and len(key) > 2:
            raise InvalidInput((where, f"{key!r:.60} is an unknown column; {advice} Rename or remove it"))
        notes.append(f"The column {key!r:.60} is not one of ours, and was left out.")


def _table_rows(text: str, header: tables.Header, notes: list[str]) -> _Rows:
    keys = _keys_of(header)
    _check_columns(keys, f"row {header.line}", notes)
    rows: _Rows = []
    body = islice(io.StringIO(text), header.line, None)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for number, raw_cells in enumerate(reader, start=header.line + 1):
            cells = [cell.strip().strip("\u200b\ufeff") for cell in raw_cells]
            if not any(cells) or cells[0].startswith(("#", "```")) or [_key(cell) for cell in cells] == keys:
                continue
            pairs = zip(keys, cells, strict=False)
            written = {key: cell for key, cell in pairs if key in _COLUMNS}
            row = {key: _value(key, cell) for key, cell in written.items()}
            if written.get("name", "").lower().rstrip(":") in _TOTALS:
                notes.append(f"Row {number} is a row of totals, and was left out.")
                continue
            rows.append((f"row {number}", _TooWide() if any(cells[len(keys) :]) else row))
    except csv.Error as error:
        raise tables.invalid_csv(f"row {header.line + reader.line_num}", error) from None
    return rows


class _TooWide:
    """A row with more cells than the header."""


def _value(key: str, cell: str) -> str | None:
    """Return what a cell says, or None if it is empty."""
    if cell.lower() in _EMPTY:
        return None
    if key in _FREE_TEXT and cell.lower() == "none":
        return ""
    # Spreadsheets, and our own export, put an apostrophe before text that would be read as something else.
    is_quoted = cell.startswith("'") and (cell[1:2].isdigit() or needs_apostrophe(cell[1:]))
    return cell[1:] if is_quoted and cell != "'" else cell


def needs_apostrophe(text: str) -> bool:
    """Tell whether a cell with just this text would be read as a formula, a keyword or other text."""
    is_keyword = text.lower() in (*_EMPTY, "none") or text.lower().rstrip(":") in _TOTALS
    return is_keyword or text.startswith(("=", "+", "-", "@", "'"))


def _document_rows(text: str, inventory: Inventory) -> _Rows:
    try:
        document = textfiles.with_plain_keys(textfiles.load_document(text))
    except UserError as error:
        raise InvalidInput(("file", f"{error}. A CSV file needs a header row with a name column")) from None
    listed = isinstance(document, dict) and "nodes" in document
    nodes = document["nodes"] if listed else document
    if nodes is None:
        return []
    if not isinstance(nodes, list):
        raise InvalidInput(
            ("file", "has no nodes; give YAML or JSON with a list under `nodes`, or CSV with a name column")
        )
    rows: _Rows = []
    for number, node in enumerate(nodes, start=1):
        if not isinstance(node, dict):
            rows.append((f"node {number}", node))
            continue
        row = {_key(key): value for key, value in node.items()}
        name = row.get("name")
        label = f" ({name!a:.70})".replace("'", "") if isinstance(name, str) else ""
        rows.append((f"node {number}{label}", row))
        if listed and isinstance(row.get("gpus") or [], list) and "max_adapters" not in row:
            inventory.one_slot.add(rows[-1][0])
    return rows


def _take_noted(row: dict[str, Any], stored_notes: Mapping[str, str]) -> list[str]:
    """Remove a row's unchanged notes and other tools' keys, and return the latter as lines."""
    stored = stored_notes.get(str(row.get("name")).lower())
    if stored and isinstance(row.get("notes"), str) and plain_notes(row["notes"]) == plain_notes(stored):
        del row["notes"]
    return [f"{key}: {value}" for key in _NOTED if isinstance(value := row.pop(key, None), str)]


def _entry(row: Any) -> NodeEntry:
    if isinstance(row, _TooWide):
        raise InvalidInput(
            ("", "has more cells than the header; put quotes around a cell that holds the separator")
        )
    if isinstance(row, dict):
        if isinstance(row.get("gpus"), str) and row["gpus"].startswith("["):
            row["gpus"] = _listed_cards(row["gpus"])  # In place, so that repeats of its UUIDs are found.
        row = dict(row)
        if isinstance(row.get("gpus"), list):
            row = {key: value for key, value in row.items() if value is not None or key not in _COLUMNS}
            row["gpus"] = [_card_keys(card) for card in row["gpus"][: MOST_CARDS + 1]]
        else:
            _expand_cards(row)
    try:
        return NodeEntry.model_validate(row)
    except ValidationError as error:
        problems = InvalidInput.from_pydantic(error.errors()).problems
        # A table's row describes all of its cards at once, so one mistake would be told for each.
        said = {(re.sub(r"^gpus\.[0-9]+\.", "", key), what): None for key, what in problems}
        raise InvalidInput(*said) from None


def _listed_cards(cell: str) -> Any:
    try:
        return textfiles.load_document(cell)
    except UserError:
        raise InvalidInput(("gpus", "must be the number of cards, such as 2, or a JSON list")) from None


def _card_keys(card: Any) -> Any:
    if not isinstance(card, dict):
        return card
    return {_CARD_COLUMNS.get(_key(key), _key(key)): value for key, value in card.items()}


def _expand_cards(row: dict[str, Any]) -> None:
    """Turn a count of cards and their columns into a list. `a|b` gives each card its own value."""
    columns = {key: value for key in _CARD_COLUMNS if (value := row.pop(key, None)) is not None}
    uuids = _uuids(row)
    row.pop("gpu_uuids", None)
    count = row.pop("gpus", None)
    if count is None and not (columns or uuids):
        return
    if not isinstance(count, str | int | float) or not (
        match := re.fullmatch(r"([0-9]{1,3})([.,]0+)?", str(count))
    ):
        raise InvalidInput(("gpus", "must be the number of cards, such as 2, or a list of cards"))
    cards: list[dict[str, Any]] = [{} for _ in range(int(match[1]))]
    each = {key: str(value).split("|") for key, value in columns.items() if "|" in str(value)}
    for column, values in (each | ({"gpu_uuids": uuids} if uuids else {})).items():
        if len(values) != len(cards):
            raise InvalidInput((column, f"names {len(values)} cards, but gpus is {len(cards)}; correct one"))
    for index, card in enumerate(cards):
        for column, value in columns.items():
            own = _value(column, each[column][index].strip()) if column in each else value
            card[_CARD_COLUMNS[column]] = own
        card["uuid"] = uuids[index] if uuids else None
    row["gpus"] = cards


def _uuids(row: dict[str, Any]) -> list[str]:
    if isinstance(cards := row.get("gpus"), list):
        found = (_card_keys(card).get("uuid") for card in cards[: MOST_CARDS + 1] if isinstance(card, dict))
        return [uuid for uuid in found if isinstance(uuid, str) and uuid]
    listed = row.get("gpu_uuids")
    return re.findall(r"[^\s;,|]+", listed) if isinstance(listed, str) else []


def _repeats(row: Any, where: str, seen: dict[str, str]) -> list[str]:
    if not isinstance(row, dict):
        return []
    names = [row["name"]] if isinstance(row.get("name"), str | int) else []
    said = []
    for kind, value in [*(("name", name) for name in names), *(("GPU UUID", uuid) for uuid in _uuids(row))]:
        key = f"{kind} {value}".lower()
        if key in seen:
            said.append(f"the {kind} {value!a:.70} is repeated from {seen[key]}; each must be unique")
        seen.setdefault(key, where)
    return said
