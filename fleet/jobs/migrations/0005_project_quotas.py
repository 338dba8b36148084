from typing import Any

from django.db import migrations, models


def keep_admins_projects_apart(apps: Any, _: Any) -> None:
    """Leave their own quota to the projects that an admin made or closed. The rest were made by naming."""
    entries = apps.get_model("accounts", "AuditEntry").objects.order_by("at")
    for project in apps.get_model("jobs", "Project").objects.all():
        openings = f"Set project {project.name}: ", f"In the admin, project {project.name}: "
        named = models.Q(text__startswith=openings[0]) | models.Q(text__startswith=openings[1])
        first = entries.filter(named).first()
        is_admins = first and not project.jobs.filter(submitted_at__lt=first.at).exists()
        limits = project.max_gpus, project.max_cpus, project.max_ram_mb, project.max_jobs
        if is_admins or project.members_only or set(limits) != {None}:
            project.own_quota = True
            project.save(update_fields=["own_quota"])


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0003_personal_limits"),
        ("jobs", "0004_kept_files_and_working_folders"),
    ]

    operations = [
        migrations.CreateModel(
            name="ProjectPolicy",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "create_by_naming",
                    models.BooleanField(
                        default=True,
                        help_text="A member's job may name a project that does not exist yet, which makes it.",
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "project policy",
            },
        ),
        migrations.AddField(
            model_name="project",
            name="own_quota",
            field=models.BooleanField(
                default=False,
                help_text="Else, unless it has a limit, its jobs count against the quota of default.",
            ),
        ),
        migrations.RunPython(keep_admins_projects_apart, migrations.RunPython.noop),
    ]
