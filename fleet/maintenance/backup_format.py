"""The format of a backup: a zip file that is the same whichever database it came from.

manifest.json        a `Manifest`
tables/NAME.jsonl    an object for each row, by column
keys/NAME            the home's keys and its client.json
files/...            logs, metrics, uploads, artifacts and checkpoints, as they lie in the home
"""

from datetime import datetime

from pydantic import BaseModel

from fleet.maintenance.schema import Migration
from gpufleet.units import show_bytes

FORMAT = 1
MANIFEST = "manifest.json"
KEYS = ("secret_key", "vault_key", "client.json")


class Manifest(BaseModel):
    format: int
    version: str
    made_at: datetime
    migrations: list[Migration]
    rows: dict[str, int]
    files: int
    file_bytes: int

    def __str__(self) -> str:
        counts = {
            "jobs": "jobs_job",
            "adapters": "adapters_adapter",
            "nodes": "inventory_node",
            "people": "accounts_user",
        }
        listed = ", ".join(f"{what}: {self.rows.get(table, 0):,}" for what, table in counts.items())
        return f"{listed}, files: {self.files:,} ({show_bytes(self.file_bytes)})"
