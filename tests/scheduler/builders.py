"""Short ways to write fleets and jobs, and a clock that drives `plan` as the server does."""

from dataclasses import fields, replace

from scheduler import Card, Job, Node, Request, Running, Settings, Snapshot, plan

GIB = 1024
HOUR = 3600.0
DAY = 24 * HOUR
_REQUEST_FIELDS = {field.name for field in fields(Request)}


def node(name, cards=1, type="rtx-4090", total_mb=24564, **more):
    return Node(name, cards=tuple(Card(index, type, total_mb) for index in range(cards)), **more)


def job(job_id, **values):
    """Takes the fields of `Job` and of its `Request`. It has one card unless told otherwise."""
    asked = {name: values.pop(name) for name in _REQUEST_FIELDS & values.keys()}
    return Job(job_id, Request(**{"gpus": 1, **asked}), **values)


def snapshot(nodes, queued=(), running=(), usage=None, quotas=None, **settings):
    return Snapshot(
        tuple(nodes), tuple(running), tuple(queued), usage or {}, quotas or {}, settings=Settings(**settings)
    )


def after(state, planned, now):
    """The snapshot once the plan is committed."""
    queued = {job.id: job for job in state.queued}
    victims = {preemption.victim_id for preemption in planned.preemptions}
    running = [replace(run, stopping=True) if run.job.id in victims else run for run in state.running]
    running += [Running(queued.pop(start.job_id), start.allocations, now) for start in planned.starts]
    return replace(state, running=tuple(running), queued=tuple(queued.values()))


def busy(nodes, jobs, queued=(), **more):
    """A fleet on which `jobs` started at time 0, one after another, and `queued` have arrived since."""
    state = snapshot(nodes, **more)
    for one in jobs:
        state = replace(state, queued=(one,))
        state = after(state, plan(state, 0), 0)
        assert not state.queued, f"job {one.id} did not start"
    return replace(state, queued=tuple(queued))


def places(planned):
    return {start.job_id: "|".join(part.node for part in start.allocations) for start in planned.starts}


def wait_of(planned, job_id):
    return next(wait for wait in planned.waits if wait.job_id == job_id)


def run_queue(state, seconds, until_started=None):
    """Each job's last start. Queued jobs arrive at `submitted_s` and run for `seconds[id]`."""
    coming, state, now = list(state.queued), replace(state, queued=()), 0.0
    starts = {}
    while until_started not in starts:
        ended = [run for run in state.running if run.stopping or run.started_s + seconds[run.job.id] <= now]
        requeued = [replace(run.job, queued_s=now) for run in ended if run.stopping]
        arrived = [one for one in coming if one.submitted_s <= now]
        coming = [one for one in coming if one.submitted_s > now]
        running = tuple(run for run in state.running if run not in ended)
        state = replace(state, running=running, queued=(*state.queued, *requeued, *arrived))
        planned = plan(state, now, explain=())
        starts |= {start.job_id: now for start in planned.starts}
        for preemption in planned.preemptions:
            starts.pop(preemption.victim_id, None)
        state = after(state, planned, now)
        events = [now + 30 if run.stopping else run.started_s + seconds[run.job.id] for run in state.running]
        events += [one.submitted_s for one in coming]
        if not events:
            break
        now = min(events)
    return starts
