import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0002_production")]

    operations = [
        # Only names in Python change. The columns stay as they are.
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RenameField("launch", "carrier", "base_launch"),
                migrations.AlterField(
                    "launch",
                    "base_launch",
                    models.ForeignKey(
                        blank=True,
                        db_column="carrier_id",
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="attached_launches",
                        to="jobs.launch",
                    ),
                ),
                migrations.AlterField(
                    "launch",
                    "base_key",
                    models.CharField(
                        blank=True, help_text="Of a base launch: which jobs may attach to it.", max_length=64
                    ),
                ),
                migrations.AlterField(
                    "memoryestimate",
                    "node",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="estimate_requests",
                        to="inventory.node",
                    ),
                ),
            ]
        ),
        migrations.AddField(
            "sweep",
            "parents",
            models.ManyToManyField(
                blank=True,
                help_text="What all of its jobs run after.",
                related_name="child_sweeps",
                to="jobs.job",
            ),
        ),
    ]
