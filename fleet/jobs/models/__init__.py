from fleet.jobs.models.estimates import MemoryEstimate
from fleet.jobs.models.files import Artifact, Upload
from fleet.jobs.models.jobs import Attempt, Decision, Event, Job, Sweep, Usage
from fleet.jobs.models.launches import Launch, Reservation
from fleet.jobs.models.projects import Membership, Project

__all__ = [
    "Artifact",
    "Attempt",
    "Decision",
    "Event",
    "Job",
    "Launch",
    "Membership",
    "MemoryEstimate",
    "Project",
    "Reservation",
    "Sweep",
    "Upload",
    "Usage",
]
