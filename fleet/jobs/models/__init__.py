from fleet.jobs.models.estimates import MemoryEstimate
from fleet.jobs.models.files import Artifact, Upload
from fleet.jobs.models.jobs import Attempt, Decision, Event, Job, Project, Sweep, Usage
from fleet.jobs.models.launches import Launch, Reservation

__all__ = [
    "Artifact",
    "Attempt",
    "Decision",
    "Event",
    "Job",
    "Launch",
    "MemoryEstimate",
    "Project",
    "Reservation",
    "Sweep",
    "Upload",
    "Usage",
]
