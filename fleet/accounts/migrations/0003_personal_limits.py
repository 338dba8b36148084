from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0002_token_limits"),
    ]

    operations = [
        migrations.AddField(
            model_name="user",
            name="max_gpus",
            field=models.PositiveIntegerField(
                blank=True,
                help_text="At once, in all projects. Empty: no limit.",
                null=True,
                verbose_name="most cards",
            ),
        ),
        migrations.AddField(
            model_name="user",
            name="max_jobs",
            field=models.PositiveIntegerField(
                blank=True,
                help_text="Running at once, in all projects. Empty: no limit.",
                null=True,
                verbose_name="most jobs",
            ),
        ),
    ]
