"""Pages and lists with 100,000 jobs stored, and a log of 1 GB.

python -m benchmarks.pages

The rows are copies of a real job's, spread over 30 people, 10 projects and a year. 500 jobs are queued. Each
address is fetched 15 times from the real server, on SQLite, and then once in this process to count queries.
"""

import os
import random
import statistics
import tempfile
import time
import uuid
from datetime import timedelta
from pathlib import Path

import django
import httpx2

from tests.support.lab import Lab

JOBS, QUEUED, SWEEPS = 100_000, 500, 2000
PATHS = """
/ /jobs /jobs?q=resnet /jobs?q=nothing /jobs?owner=person7&state=failed /jobs?ended=2000 /jobs/50000 /sweeps
/sweeps/2 /timeline /timeline?span=7+d /accuracy /adapters /reports /reports?since=2000-01-01 /projects
/projects/project1 /people /audit /audit?q=nothing /account /nodes/birch /submit /metrics /admin/jobs/job/
/api/v1/jobs /api/v1/jobs?q=nothing /api/v1/jobs?project=project3&state=failed&cursor=5000
/api/v1/jobs?kind=hold /api/v1/sweeps /api/v1/sweeps/2 /api/v1/nodes /api/v1/adapters /api/v1/usage
/api/v1/audit /api/v1/users /jobs/1 /api/v1/jobs/1/logs?offset=-262144 /api/v1/jobs/1/logs/search?q=nothing
"""


def copies(row, changes):
    model = type(row)
    fields = {field.attname: getattr(row, field.attname) for field in model._meta.concrete_fields}
    fields.pop(model._meta.pk.attname)
    return model.objects.bulk_create((model(**fields | one) for one in changes), batch_size=2000)


def fill(count):
    """Adds `count` ended jobs."""
    from django.utils import timezone

    from fleet.accounts.models import AuditEntry, User
    from fleet.adapters.models import Adapter
    from fleet.jobs.models import Artifact, Event, Job, Launch, Project, Sweep
    from fleet.reports.models import DailyUsage

    chance, now, job = random.Random(count), timezone.now(), Job.objects.get(pk=1)
    people = [User.objects.get_or_create(username=f"person{n}")[0].pk for n in range(30)]
    projects = [Project.objects.get_or_create(name=f"project{n}")[0].pk for n in range(10)]
    sweeps = Sweep.objects.bulk_create(
        Sweep(name="search", owner_id=people[0], project_id=projects[0], spec={})
        for _ in range(count * SWEEPS // JOBS)
    )
    times = [now - timedelta(days=365 * (1 - n / count)) for n in range(count)]

    def varied(n):
        whose, state = chance.randrange(30), chance.choice(["succeeded"] * 4 + ["failed"])
        return {
            "owner_id": people[whose],
            "project_id": projects[whose % 10],
            "state": state,
            "is_named": True,
            "name": f"{chance.choice(['resnet', 'bert', 'llama'])} lr={chance.random():.4f}",
            "sweep_id": sweeps[0 if n < 1000 else n * len(sweeps) // count].pk if n < 1000 or n % 2 else None,
            **dict.fromkeys(("submitted_at", "started_at", "ended_at"), times[n]),
        }

    jobs, first = copies(job, map(varied, range(count))), job.latest
    at = ("placed_at", "started_at", "ended_at")
    attempts = copies(first, ({"job_id": one.pk, **dict.fromkeys(at, one.ended_at)} for one in jobs))
    copies(first.decision, ({"attempt_id": one.pk} for one in attempts))
    launch = first.launches.get()
    launches = copies(launch, ({"id": uuid.uuid4(), "placed_at": one.placed_at} for one in attempts))
    copies(launch.reservations.get(), ({"launch_id": one.pk} for one in launches))
    link = Launch.attempts.through
    link.objects.bulk_create(link(launch=one, attempt=of) for one, of in zip(launches, attempts, strict=True))
    copies(Event.objects.first(), ({"job_id": one.pk} for one in jobs for _ in range(4)))
    copies(AuditEntry.objects.last(), ({} for _ in jobs))
    weights = Artifact.objects.get(launch=launch)
    Adapter.objects.bulk_create(
        Adapter(job=one, weights=weights, name=one.name, rank=8) for one in jobs[::10]
    )
    daily = {(one.ended_at.date(), one.owner_id, one.project_id) for one in jobs}
    DailyUsage.objects.bulk_create(
        (
            DailyUsage(day=d, user_id=u, project_id=p, simulated=True, allocated_s=9e4, jobs=9)
            for d, u, p in daily
        ),
        ignore_conflicts=True,
    )


def count_queries(path):
    from django.db import connection
    from django.test import Client
    from django.test.utils import CaptureQueriesContext

    from fleet.accounts.models import User

    client = Client(headers={"Host": "localhost"})
    client.force_login(User.objects.get(username="admin"))
    with CaptureQueriesContext(connection) as queries:
        assert client.get(path).status_code == 200, path
    return len(queries)


def main():
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        lab.add_worker("birch", "--simulate", ",".join(["a100:81920"] * 8), "--cpus", 8)
        lab.run('echo 1 > "$GPUFLEET_OUTPUT_DIR/result"; echo done', resources={"gpus": 1})
        os.environ |= {"GPUFLEET_HOME": str(lab.home), "DJANGO_SETTINGS_MODULE": "fleet.settings"}
        django.setup()
        with next(lab.home.glob("files/launches/*/*.log")).open("ab") as log:
            for _ in range(1000):
                log.write(b"step 12345 of 99999, loss 0.12345, lr 0.0001, ok\n" * 20408)
        lab.post(
            "/sweeps", command="sleep 900 # {n}", sweep={"n": list(range(QUEUED + 8))}, resources={"gpus": 1}
        )
        fill(2000)
        time.sleep(5)
        few = {
            path: count_queries(path.replace("50000", "1000").replace("=2000", "=20", path.count("ended")))
            for path in PATHS.split()
        }
        fill(JOBS - 2000)
        time.sleep(10)
        print("median  slowest  queries at 2,000 and at 100,000")
        with httpx2.Client(base_url=lab.url, trust_env=False, timeout=60) as browser:
            browser.get(lab.post("/login-links")["url"])
            for path in PATHS.split():
                times = [browser.get(path).elapsed.total_seconds() * 1000 for _ in range(15)]
                queries = f"{few[path]:3} {count_queries(path):3}"
                print(
                    f"{statistics.median(times):4.0f} ms {max(times):5.0f} ms {queries}  {path}", flush=True
                )


if __name__ == "__main__":
    main()
