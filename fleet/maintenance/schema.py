"""Which migrations a database or a backup has had, and the models as they were then."""

from typing import Any

from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from gpufleet.errors import UserError

Migration = tuple[str, str]


def applied() -> list[Migration]:
    return sorted(MigrationRecorder(connection).applied_migrations())


def check_known(migrations: list[Migration], whose: str) -> None:
    """Raise `UserError` if a migration is from a later version."""
    if unknown := sorted(set(migrations) - set(MigrationLoader(None).graph.nodes)):
        raise UserError(
            f"{whose} is from a later gpufleet than this one (it has the migration {'.'.join(unknown[0])}). "
            "Upgrade gpufleet."
        )


def models_after(migrations: list[Migration]) -> dict[str, Any]:
    """Return the models as they are after these migrations, by table."""
    state = MigrationLoader(None).project_state(migrations)
    every = state.apps.get_models(include_auto_created=True)
    return {model._meta.db_table: model for model in every if not model._meta.proxy}
