"""Statements on one table, for the paths that run for every job and every heartbeat.

The ORM takes several times as long to build a simple query as the database takes to run it.
A condition is a field with a value, a list or set of values, or None. Everywhere else, use the ORM.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Field, JSONField, Model
from django.db.models.base import ModelState
from pydantic_core import from_json

M = TypeVar("M", bound=Model)
_MANY = (list, set, frozenset)
# SQLite takes 32,766 parameters.
_MOST_AT_ONCE = 10_000


class Plus(NamedTuple):
    """As a new value: the old one and this much."""

    amount: float


def cursor_of(database: Any) -> Any:
    """For statements whose text repeats."""
    return database.prepared_cursor() if database.vendor == "postgresql" else database.cursor()


def select(model: type[M], **where: Any) -> list[M]:
    """Sends no signal, and calls no `__init__`."""
    names, found = _names(model), []
    for row in values(model, *names, **where):
        found.append(one := model.__new__(model))
        one._state = state = ModelState()
        state.adding, state.db = False, DEFAULT_DB_ALIAS
        one.__dict__.update(zip(names, row, strict=True))
    return found


def first(model: type[M], **where: Any) -> M | None:
    """For a condition that one row meets at most."""
    return next(iter(select(model, **where)), None)


def get(model: type[M], pk: object) -> M:
    [row] = select(model, pk=pk)
    return row


def by_pk(model: type[M], pks: Iterable[object]) -> dict[Any, M]:
    return {row.pk: row for row in select(model, pk=set(pks))}


def column(model: type[Model], name: str, /, **where: Any) -> list[Any]:
    return [value for (value,) in values(model, name, **where)]


def mapping(model: type[Model], key: str, name: str, /, **where: Any) -> dict[Any, Any]:
    return {row[0]: row[1] for row in values(model, key, name, **where)}


def values(model: type[Model], *names: str, **where: Any) -> list[Sequence[Any]]:
    """In no particular order."""
    for name, wanted in where.items():
        if isinstance(wanted, _MANY) and not 0 < len(wanted) <= _MOST_AT_ONCE:
            every = list(wanted)
            parts = (every[at : at + _MOST_AT_ONCE] for at in range(0, len(every), _MOST_AT_ONCE))
            return [row for part in parts for row in values(model, *names, **{**where, name: part})]
    condition, params = _condition(model, where)
    database = connections[DEFAULT_DB_ALIAS]
    with cursor_of(database) as cursor:
        cursor.execute(f"SELECT {_columns(model, names)} FROM {_table(model)} WHERE {condition}", params)
        found: list[Any] = cursor.fetchall()
    if readers := _readers(model, names):
        found = [list(row) for row in found]
        for at, read, expression in readers:
            for row in found:
                row[at] = read(row[at], expression, database)
    return found


def exists(model: type[Model], **where: Any) -> bool:
    condition, params = _condition(model, where)
    with cursor_of(connections[DEFAULT_DB_ALIAS]) as cursor:
        cursor.execute(f"SELECT 1 FROM {_table(model)} WHERE {condition} LIMIT 1", params)
        return cursor.fetchone() is not None


def insert(row: M) -> M:
    """Sends no signal, and calls no `save`."""
    model, database = type(row), connections[DEFAULT_DB_ALIAS]
    names = tuple(name for name in _names(model) if row.pk is not None or name != "id")
    params = [_field(model, name).get_db_prep_save(getattr(row, name), database) for name in names]
    statement = f"INSERT INTO {_table(model)} ({_columns(model, names)}) VALUES ({_marks(len(names))})"
    with cursor_of(database) as cursor:
        cursor.execute(statement + ' RETURNING "id"' * (row.pk is None), params)
        if row.pk is None:
            [(row.pk,)] = cursor.fetchall()
    row._state.adding, row._state.db = False, DEFAULT_DB_ALIAS
    return row


def update(model: type[Model], where: Mapping[str, Any], **changes: Any) -> int:
    """How many rows met the condition."""
    statement, params = _update(model, where, changes)
    with cursor_of(connections[DEFAULT_DB_ALIAS]) as cursor:
        cursor.execute(statement, params)
        return int(cursor.rowcount)


def jot(model: type[Model], where: Mapping[str, Any], **changes: Any) -> int:
    """As `update`. Outside a transaction PostgreSQL skips the wait for its disk, and a crash may undo it."""
    statement, params = _update(model, where, changes)
    database = connections[DEFAULT_DB_ALIAS]
    if database.vendor == "postgresql" and not database.in_atomic_block:
        statement += " AND set_config('synchronous_commit', 'off', true) IS NOT NULL"
    with cursor_of(database) as cursor:
        cursor.execute(statement, params)
        return int(cursor.rowcount)


def update_each(model: type[Model], changes: Mapping[Any, Mapping[str, Any]], **where: Any) -> None:
    """By primary key, and in its order, so that two callers can't deadlock."""
    batches: list[tuple[str, list[list[Any]]]] = []
    for pk in sorted(changes):
        statement, params = _update(model, {"pk": pk, **where}, changes[pk])
        if not batches or batches[-1][0] != statement:
            batches.append((statement, []))
        batches[-1][1].append(params)
    for statement, batch in batches:
        with cursor_of(connections[DEFAULT_DB_ALIAS]) as cursor:
            cursor.executemany(statement, batch)


def _update(
    model: type[Model], where: Mapping[str, Any], changes: Mapping[str, Any]
) -> tuple[str, list[Any]]:
    database, settings, params = connections[DEFAULT_DB_ALIAS], [], []
    for name, value in changes.items():
        target, adds = _columns(model, (name,)), isinstance(value, Plus)
        settings.append(f"{target} = {target} + %s" if adds else f"{target} = %s")
        params.append(value.amount if adds else _field(model, name).get_db_prep_save(value, database))
    condition, more = _condition(model, where)
    return f"UPDATE {_table(model)} SET {', '.join(settings)} WHERE {condition}", params + more


def _condition(model: type[Model], where: Mapping[str, Any]) -> tuple[str, list[Any]]:
    database, terms, params = connections[DEFAULT_DB_ALIAS], [], []
    for name, wanted in where.items():
        target, prepare = _columns(model, (name,)), _field(model, name).get_db_prep_value
        if wanted is None:
            terms.append(f"{target} IS NULL")
        elif isinstance(wanted, _MANY) and wanted and database.vendor == "postgresql":
            # One text for any number of values.
            terms.append(f"{target} = ANY(%s)")
            params.append([prepare(value, database) for value in wanted])
        elif isinstance(wanted, _MANY):
            terms.append(f"{target} IN ({_marks(len(wanted)) or 'NULL'})")
            params += [prepare(value, database) for value in wanted]
        else:
            terms.append(f"{target} = %s")
            params.append(prepare(wanted, database))
    return " AND ".join(terms) or "TRUE", params


def _marks(count: int) -> str:
    return ", ".join(["%s"] * count)


def _table(model: type[Model]) -> str:
    return f'"{model._meta.db_table}"'


@cache
def _field(model: type[Model], name: str) -> "Field[Any, Any]":
    field = model._meta.pk if name == "pk" else model._meta.get_field(name)
    assert isinstance(field, Field)
    return field


@cache
def _names(model: type[Model]) -> tuple[str, ...]:
    return tuple(field.attname for field in model._meta.concrete_fields)


@cache
def _columns(model: type[Model], names: tuple[str, ...]) -> str:
    return ", ".join(f'"{_field(model, name).column}"' for name in names)


@cache
def _readers(model: type[Model], names: tuple[str, ...]) -> list[tuple[int, Callable[..., Any], object]]:
    """What turns the database's values into the fields', as the ORM would."""
    database = connections[DEFAULT_DB_ALIAS]
    columns = [_field(model, name).get_col(model._meta.db_table) for name in names]
    return [
        (at, read, one)
        for at, one in enumerate(columns)
        for read in (
            [_read_json]
            if isinstance(one.target, JSONField)
            else database.ops.get_db_converters(one) + one.get_db_converters(database)
        )
    ]


def _read_json(text: str | None, *_: object) -> Any:
    """Quicker than `json`, and rows share their keys. It refuses deep nesting and lone surrogates."""
    if text is None:
        return None
    try:
        return from_json(text, cache_strings="keys")
    except ValueError:
        return json.loads(text)
