"""`gpufleet restore`: bring the database to the backup's schema, load it, and migrate on from there."""

import json
import math
import os
import shutil
import zipfile
import zlib
from itertools import islice
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import DatabaseError, connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.models import Max, QuerySet
from django.utils import timezone
from pydantic import ValidationError

from fleet import lifecycle
from fleet.adapters.models import Adapter
from fleet.core import blobs
from fleet.jobs.models import Job, Sweep
from fleet.maintenance import backup_format, schema
from gpufleet.errors import UserError
from gpufleet.files import relative_parts, write_private

_ROWS_AT_ONCE = 500
_LEAST_ID_GAP = 10_000
_DAMAGED = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValidationError, json.JSONDecodeError)


def restore(source: Path, pause_queue: bool) -> str:
    """Restore a backup, and return a summary. Rows load last, so a run that fails can be repeated."""
    try:
        with zipfile.ZipFile(source) as zipped:
            manifest = _manifest_of(zipped)
            _check_empty(zipped, manifest)
            _unpack(zipped)
            _migrate_to(manifest.migrations)
            _load(zipped, manifest)
    except _DAMAGED as error:
        cause = str(error).partition("\n")[0] or "it ends early"
        raise UserError(
            f"{source} is not a whole backup ({cause}). Give a file that `gpufleet backup` wrote."
        ) from None
    except DatabaseError as error:
        raise UserError(
            f"The database did not take the backup: {error}. Check GPUFLEET_DATABASE_URL."
        ) from None
    except OSError as error:
        raise UserError(f"Can't restore {source}: {error}. Check the path and the free space.") from None
    try:
        call_command("migrate", verbosity=0, skip_checks=True)
    except DatabaseError as error:
        raise UserError(
            f"The backup is in, but could not be brought up to this version: {error}. "
            "Correct that, and restore it into another empty database."
        ) from None
    said = [f"Restored the state of {manifest.made_at:%Y-%m-%d %H:%M} UTC, with {manifest}."]
    if pause_queue:
        paused = lifecycle.pause_queue()
        said.append(
            f"Paused {paused} queued or running job{'s' * (paused != 1)}. `gpufleet resume` lets them go."
        )
        said.append(f"New ids skip {_skip_ids(manifest):,}, so that none is given out a second time.")
    if "keys/vault_key" not in zipped.namelist():
        said.append("Its secrets need the GPUFLEET_VAULT_KEY that the server had.")
    return "\n".join(said)


def _skip_ids(manifest: backup_format.Manifest) -> int:
    """Pass over the ids that may have been given out since the backup: 10,000, and one for each second."""
    age_s = max(0, (timezone.now() - manifest.made_at).total_seconds())
    gap = _LEAST_ID_GAP * (1 + math.ceil(age_s / _LEAST_ID_GAP))
    with transaction.atomic(), connection.cursor() as cursor:
        for model in (Job, Sweep, Adapter):
            table, last = model._meta.db_table, model.objects.aggregate(last=Max("pk"))["last"] or 0
            if connection.vendor == "postgresql":
                cursor.execute("SELECT setval(pg_get_serial_sequence(%s, 'id'), %s)", [table, last + gap])
            else:
                cursor.execute("DELETE FROM sqlite_sequence WHERE name = %s", [table])
                cursor.execute("INSERT INTO sqlite_sequence VALUES (%s, %s)", [table, last + gap])
    return gap


def _manifest_of(zipped: zipfile.ZipFile) -> backup_format.Manifest:
    written = json.loads(zipped.read(backup_format.MANIFEST))
    if isinstance(written, dict) and written.get("format") not in (None, *range(1, backup_format.FORMAT + 1)):
        raise UserError("This backup is from a later gpufleet than this one. Upgrade gpufleet.")
    manifest = backup_format.Manifest.model_validate(written)
    schema.check_known(manifest.migrations, "This backup")
    if (count := len(_files_in(zipped))) != manifest.files:
        raise zipfile.BadZipFile(f"it has {count} files of {manifest.files}")
    return manifest


def _files_in(zipped: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [one for one in zipped.infolist() if one.filename.startswith("files/") and not one.is_dir()]


def _check_empty(zipped: zipfile.ZipFile, manifest: backup_format.Manifest) -> None:
    """Raise `UserError` if the database has been used, or the home holds another fleet's data."""
    applied, is_sqlite = schema.applied(), connection.vendor == "sqlite"
    is_newer = not set(applied) <= set(manifest.migrations)
    if is_newer or (applied and any(QuerySet(one).exists() for one in schema.models_after(applied).values())):
        remedy = "Give a new --home" if is_sqlite else "Create a new one for GPUFLEET_DATABASE_URL"
        raise UserError(f"The database is not empty. {remedy}, and restore before any server has used it.")
    has_embedded = not is_sqlite and (settings.HOME / "gpufleet.sqlite3").exists()
    in_use = has_embedded or any(blobs.stored("").glob("*/*"))
    if in_use and zipped.read("keys/secret_key").decode().strip() != settings.SECRET_KEY:
        raise UserError(f"{settings.HOME} holds another fleet's data. Give a new --home.")


def _unpack(zipped: zipfile.ZipFile) -> None:
    for name in backup_format.KEYS:
        if f"keys/{name}" in zipped.namelist():
            write_private(settings.HOME / name, zipped.read(f"keys/{name}").decode())
    partial = blobs.stored("incoming/restoring")
    partial.parent.mkdir(parents=True, exist_ok=True)
    for entry in _files_in(zipped):
        path = settings.MEDIA_ROOT.joinpath(*relative_parts(entry.filename)[1:])
        # A blob's name is its hash, and a log only grows: what is there already is as good or better.
        if not path.exists() or path.stat().st_size < entry.file_size:
            with zipped.open(entry) as packed, partial.open("wb") as file:
                shutil.copyfileobj(packed, file)
            partial.chmod(0o600)
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(path)
    os.sync()


def _migrate_to(migrations: list[schema.Migration]) -> None:
    executor = MigrationExecutor(connection)
    parents = {parent.key for one in migrations for parent in executor.loader.graph.node_map[one].parents}
    executor.migrate([one for one in migrations if one not in parents])


def _load(zipped: zipfile.ZipFile, manifest: backup_format.Manifest) -> None:
    models = schema.models_after(manifest.migrations)
    # Foreign keys are checked at the commit, so the tables may come in any order.
    with transaction.atomic(), connection.cursor() as cursor:
        for table, model in models.items():
            if (count := _load_table(zipped, table, model, cursor)) != manifest.rows[table]:
                raise zipfile.BadZipFile(f"{table} has {count} rows of {manifest.rows[table]}")
        for statement in connection.ops.sequence_reset_sql(no_style(), list(models.values())):
            cursor.execute(statement)
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("ANALYZE")


def _load_table(zipped: zipfile.ZipFile, table: str, model: Any, cursor: Any) -> int:
    """Insert a table's rows and count them. The ORM would overwrite each `auto_now_add` time."""
    fields, count = model._meta.concrete_fields, 0
    columns = ", ".join(connection.ops.quote_name(field.column) for field in fields)
    statement = f'INSERT INTO "{table}" ({columns}) VALUES ({", ".join(["%s"] * len(fields))})'
    with zipped.open(f"tables/{table}.jsonl") as file:
        while batch := [json.loads(line) for line in islice(file, _ROWS_AT_ONCE)]:
            rows = [
                [field.get_db_prep_save(field.to_python(row[field.attname]), connection) for field in fields]
                for row in batch
            ]
            cursor.executemany(statement, rows)
            count += len(batch)
    return count
