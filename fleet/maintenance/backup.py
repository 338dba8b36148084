"""`gpufleet backup`: the database as of one moment, and every file that it names."""

import contextlib
import json
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import DatabaseError, connection
from django.db.models import QuerySet
from django.utils import timezone

import gpufleet
from fleet.core import blobs
from fleet.maintenance import backup_format, schema
from gpufleet.errors import UserError
from gpufleet.files import sync_folder

_WITH_BLOBS = ("jobs_artifact", "jobs_upload")


def back_up(target: Path) -> str:
    """Write a backup to `target`, atomically, and return a summary for the user."""
    if target.exists():
        raise UserError(f"{target} exists already. Give a new file's name.")
    if connection.vendor == "sqlite" and not connection.settings_dict["NAME"].exists():
        raise UserError(
            f"{settings.HOME} has no embedded database. Set GPUFLEET_DATABASE_URL as the server has it."
        )
    try:
        with tempfile.NamedTemporaryFile(dir=target.parent, prefix=f".{target.name}.") as partial:
            with (
                blobs.nothing_deleted(),
                zipfile.ZipFile(
                    partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
                ) as zipped,
            ):
                manifest = _write_backup(zipped)
            partial.flush()
            os.fsync(partial.fileno())
            os.replace(partial.name, target)
            Path(partial.name).touch()  # For the `with` to delete.
        sync_folder(target.parent)
    except DatabaseError as error:
        raise UserError(f"Can't read the database: {error}. Check GPUFLEET_DATABASE_URL.") from None
    except OSError as error:
        raise UserError(
            f"Can't write {target} ({error}). Check its folder and the free space there."
        ) from None
    return f"Wrote {target}, with {manifest}.\nIt holds the server's keys, so keep it private."


def _write_backup(zipped: zipfile.ZipFile) -> backup_format.Manifest:
    with _snapshot():
        made_at, migrations = timezone.now(), schema.applied()
        if not migrations:
            raise UserError("The database is empty. Set GPUFLEET_DATABASE_URL as the server has it.")
        schema.check_known(migrations, "This database")
        models = schema.models_after(migrations)
        rows = {table: _write_table(zipped, table, model) for table, model in models.items()}
        digests = {
            one for table in _WITH_BLOBS for one in models[table].objects.values_list("sha256", flat=True)
        }
    for name in backup_format.KEYS:
        if (settings.HOME / name).exists():
            zipped.write(settings.HOME / name, f"keys/{name}")
    # Logs only grow, so each has at least what the rows above know of.
    logs = blobs.stored("launches").glob("*/*")
    sizes = [_write_file(zipped, path, zipfile.ZIP_DEFLATED) for path in logs]
    for digest in sorted(digests):
        if blobs.blob_path(digest).exists():
            sizes.append(_write_file(zipped, blobs.blob_path(digest), zipfile.ZIP_STORED))
        else:
            print(f"Warning: {blobs.blob_path(digest)} is missing from the home.", file=sys.stderr)
    manifest = backup_format.Manifest(
        format=backup_format.FORMAT,
        version=gpufleet.__version__,
        made_at=made_at,
        migrations=migrations,
        rows=rows,
        files=len(sizes),
        file_bytes=sum(sizes),
    )
    zipped.writestr(backup_format.MANIFEST, manifest.model_dump_json(indent=1))
    return manifest


@contextlib.contextmanager
def _snapshot() -> Iterator[None]:
    """Open a read-only transaction. Django's `atomic` would block SQLite's writers."""
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        else:
            cursor.execute("BEGIN DEFERRED")
        try:
            yield
        finally:
            cursor.execute("ROLLBACK")


def _write_table(zipped: zipfile.ZipFile, table: str, model: Any) -> int:
    names, count = [field.attname for field in model._meta.concrete_fields], 0
    with zipped.open(f"tables/{table}.jsonl", "w", force_zip64=True) as file:
        for row in QuerySet(model).order_by("pk").values(*names).iterator():
            file.write(json.dumps(row, default=str).encode() + b"\n")
            count += 1
    return count


def _write_file(zipped: zipfile.ZipFile, path: Path, compression: int) -> int:
    name = f"files/{path.relative_to(settings.MEDIA_ROOT)}"
    zipped.write(path, name, compression)
    return zipped.getinfo(name).file_size
