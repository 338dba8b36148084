"""A launch's files on their way to the server: waiting for room, staying on the host, and being fetched."""

import time

from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.inventory.models import Node
from fleet.jobs.models import Attempt, Job, Launch
from fleet.lifecycle.jobs import RUNNING, record
from fleet.lifecycle.launches import fail_results
from gpufleet import wire
from gpufleet.states import LaunchState, Reason

NO_ROOM, NO_ROOM_TO_SAVE = "no_room", "no_room_to_save"


def wait_for_room(launch: Launch, why: str) -> bool:
    """Tell a job that the server has no room for its files. Return False if it is not to wait."""
    with exclusive():
        launch.refresh_from_db()
        if launch.state == LaunchState.ENDED or launch.base_key:
            return not launch.base_key
        job = Job.objects.filter(pk=launch.job.pk, state=RUNNING)
        if not launch.has_exited:
            _tell_once(launch, NO_ROOM_TO_SAVE, f"{why} Its files stay on {launch.node} until there is room.")
        elif launch.abandoned or not job.filter(cancel_requested=False).exists():
            if not launch.abandoned and not launch.is_dispensable:
                fail_results(launch, Reason.CANCELLED, "Cancelled while it waited for room on the server.")
            return False
        else:
            text = (
                f"{why} The job waits until an admin frees some space. If it is cancelled, what was not sent "
                f"stays on {launch.node}."
            )
            _tell_once(launch, NO_ROOM, text)
            job.filter(detail="").update(detail=text)
    return True


def found_room(launch: Launch) -> None:
    if NO_ROOM in launch.notices:
        with exclusive():
            Job.objects.filter(pk=launch.job.pk, state=RUNNING).update(detail="")


def _tell_once(launch: Launch, key: str, text: str) -> None:
    if key not in launch.notices:
        launch.notices.append(key)
        launch.save(update_fields=["notices"])
        invalidation.touch(launch.node_id)
        record(launch.job.pk, "notice", text)


def note_kept(launch: Launch, kept: wire.Kept | None) -> None:
    stored = kept and {"files": kept.files, "size_bytes": kept.size_bytes, "until": time.time() + kept.for_s}
    Launch.objects.filter(pk=launch.pk).update(kept=stored or {})


def ask_for_kept(attempt: Attempt, by: User) -> None:
    """Have the attempt's nodes send the files that they kept."""
    with exclusive():
        launches = attempt.launches.filter(state=LaunchState.ENDED, kept__until__gt=time.time())
        if not (found := list(launches.select_related("node"))):
            raise Refusal(f"Attempt {attempt.number} of job {attempt.job_id} has no files left on a node.")
        for launch in [one for one in found if not one.kept.get("fetching")]:
            node = Node.objects.get(pk=launch.node_id)
            if not node.online:
                raise Refusal(f"{node} has the files, and is offline. Try again once it is back.")
            Launch.objects.filter(pk=launch.pk).update(kept=launch.kept | {"fetching": True})
            Node.objects.filter(pk=node.pk).update(fetches=[*node.fetches, str(launch.pk)])
            record(attempt.job_id, "notice", f"{by} asked for the files that are kept on {node}.")
            audit.record(by, f"Job {attempt.job_id}: Asked for the files that are kept on {node}")


def fetched(launch: Launch, result: wire.Fetched) -> None:
    with exclusive():
        node = Node.objects.get(pk=launch.node_id)
        if str(launch.pk) in node.fetches:
            Node.objects.filter(pk=node.pk).update(
                fetches=[one for one in node.fetches if one != str(launch.pk)]
            )
            note_kept(launch, result.left)
            how = f"could not all be fetched. {result.problem}" if result.problem else "have arrived."
            record(launch.job.pk, "notice", f"The files that were kept on {node} {how}")
