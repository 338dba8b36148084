from fleet.jobs.models.files import Artifact, Upload
from fleet.jobs.models.jobs import Attempt, Decision, Event, Job, Project, Usage
from fleet.jobs.models.launches import Launch, Reservation

__all__ = [
    "Artifact",
    "Attempt",
    "Decision",
    "Event",
    "Job",
    "Launch",
    "Project",
    "Reservation",
    "Upload",
    "Usage",
]
