"""Simple statements for the paths that run for every job and every heartbeat. Everywhere else, use the ORM.

The ORM takes several times as long to build a simple query as the database takes to run it, so here each
text is built once. A condition is a field of the model with a value, None, or a collection of values.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Model, QuerySet

M = TypeVar("M", bound=Model)
# SQLite takes 32,766 parameters.
_MOST_AT_ONCE = 10_000


class Plus(NamedTuple):
    """As a new value: the old one and this much."""

    amount: float


def select(model: type[M], *related: str, **where: Any) -> list[M]:
    """Read rows, with the rows that the `related` foreign keys point to, as `select_related` does."""
    return [row[0] for row in joined(model, *related, **where)]


def first(model: type[M], *related: str, **where: Any) -> M | None:
    return next(iter(select(model, *related, **where)), None)


def joined(model: type[Model], *paths: str, **where: Any) -> list[tuple[Any, ...]]:
    """Read each row with the row, or None, at the end of each path. A path to many repeats its row."""
    parts, names = _layout(model, paths)
    known: dict[tuple[type[Model], Any], Any] = {}
    found = []
    for row in values(model, *names, **where):
        made: dict[str, Any] = {}
        for path, part_model, columns, pk_at, parent, key in parts:
            if (one := known.get((part_model, row[pk_at]))) is None and row[pk_at] is not None:
                one = part_model.from_db(DEFAULT_DB_ALIAS, _names(part_model), row[columns])
            made[path] = known[part_model, row[pk_at]] = one
            if key and one:
                setattr(made[parent], key, one)
        found.append(tuple(made.values()))
    return found


def column(model: type[Model], name: str, /, **where: Any) -> list[Any]:
    return [value for (value,) in values(model, name, **where)]


def values(model: type[Model], *names: str, **where: Any) -> list[Sequence[Any]]:
    """Read fields as `values_list` does, in no particular order."""
    for name, wanted in where.items():
        if _is_many(wanted) and not 0 < len(wanted) <= _MOST_AT_ONCE:
            every = list(wanted)
            parts = (every[at : at + _MOST_AT_ONCE] for at in range(0, len(every), _MOST_AT_ONCE))
            return [row for part in parts for row in values(model, *names, **{**where, name: part})]
    (statement, converters), (condition, params) = _select(model, names), _condition(model, where)
    database = connections[DEFAULT_DB_ALIAS]
    with database.cursor() as cursor:
        cursor.execute(f"{statement} WHERE {condition}", params)
        found: list[Any] = [list(row) for row in cursor.fetchall()] if converters else cursor.fetchall()
    for at, convert, expression in converters:
        for row in found:
            row[at] = convert(row[at], expression, database)
    return found


def insert(row: M) -> M:
    """Insert a row and set its key. No signal is sent, and `save` is not called."""
    model, database = type(row), connections[DEFAULT_DB_ALIAS]
    fields = [_field(model, name) for name in _names(model) if row.pk is not None or name != "id"]
    columns, marks = ", ".join(f'"{field.column}"' for field in fields), ", ".join(["%s"] * len(fields))
    with database.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {_table(model)} ({columns}) VALUES ({marks})"
            + ' RETURNING "id"' * (row.pk is None),
            [field.get_db_prep_save(getattr(row, field.attname), database) for field in fields],
        )
        if row.pk is None:
            [(row.pk,)] = cursor.fetchall()
    return row


def update(model: type[Model], where: Mapping[str, Any], durable: bool = True, /, **changes: Any) -> int:
    """Change the rows that meet the condition, and count them. If not `durable`, a crash may undo it."""
    database, settings, params = connections[DEFAULT_DB_ALIAS], [], []
    for name, value in changes.items():
        field, adds = _field(model, name), isinstance(value, Plus)
        settings.append(f'"{field.column}" = ' + f'"{field.column}" + ' * adds + "%s")
        params.append(value.amount if adds else field.get_db_prep_save(value, database))
    condition, more = _condition(model, where)
    if not (durable or database.in_atomic_block) and database.vendor == "postgresql":
        condition += " AND set_config('synchronous_commit', 'off', true) IS NOT NULL"
    with database.cursor() as cursor:
        cursor.execute(f"UPDATE {_table(model)} SET {', '.join(settings)} WHERE {condition}", params + more)
        return int(cursor.rowcount)


def _is_many(wanted: object) -> bool:
    return isinstance(wanted, Collection) and not isinstance(wanted, str | bytes | dict)


def _condition(model: type[Model], where: Mapping[str, Any]) -> tuple[str, list[Any]]:
    database, terms, params = connections[DEFAULT_DB_ALIAS], [], []
    for name, wanted in where.items():
        field = _field(model, name)
        given = [field.get_db_prep_value(one, database) for one in (wanted if _is_many(wanted) else [wanted])]
        if wanted is None:
            test, given = "IS NULL", []
        elif (
            len(given) > 1 and database.vendor == "postgresql"
        ):  # One prepared text for any number of values.
            test, given = "= ANY(%s)", [given]
        else:
            test = f"IN ({', '.join(['%s'] * len(given)) or 'NULL'})"
        terms.append(f'{_table(model)}."{field.column}" {test}')
        params += given
    return " AND ".join(terms) or "TRUE", params


def _table(model: type[Model]) -> str:
    return f'"{model._meta.db_table}"'


@cache
def _field(model: type[Model], path: str) -> Any:
    name, _, rest = path.partition("__")
    field: Any = model._meta.pk if name == "pk" else model._meta.get_field(name)
    return _field(field.related_model, rest) if rest else field


@cache
def _names(model: type[Model]) -> tuple[str, ...]:
    return tuple(field.attname for field in model._meta.concrete_fields)


@cache
def _layout(model: type[Model], paths: tuple[str, ...]) -> tuple[list[tuple[Any, ...]], list[str]]:
    """Return where in a result each path's row lies and which foreign key it fills; and all the fields."""
    parts: list[tuple[Any, ...]] = []
    names: list[str] = []
    for path in ("", *paths):
        field = _field(model, path) if path else None
        part_model, (parent, _, key) = field.related_model if field else model, path.rpartition("__")
        start, own = len(names), _names(part_model)
        names += [f"{path}__{name}" if path else name for name in own]
        pk_at, is_key = start + own.index(_field(part_model, "pk").attname), field and field.many_to_one
        parts.append((path, part_model, slice(start, len(names)), pk_at, parent, key if is_key else ""))
    return parts, names


@cache
def _select(
    model: type[Model], names: tuple[str, ...]
) -> tuple[str, list[tuple[int, Callable[..., Any], Any]]]:
    """Return the ORM's own text for these fields, and what turns the database's values into theirs."""
    database, fields = connections[DEFAULT_DB_ALIAS], [_field(model, name) for name in names]
    columns = [field.get_col(field.model._meta.db_table) for field in fields]
    converters = [
        (at, convert, one)
        for at, one in enumerate(columns)
        for convert in database.ops.get_db_converters(one) + one.get_db_converters(database)
    ]
    return str(QuerySet(model).order_by().values_list(*names).query), converters
