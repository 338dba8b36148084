from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("notifications", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="subscription",
            name="muted",
            field=models.BooleanField(default=False, help_text="They chose no event at all."),
        ),
        migrations.AlterField(
            model_name="subscription",
            name="notify_on",
            field=models.JSONField(blank=True, default=list, help_text="Empty: the usual events."),
        ),
    ]
