"""The tables of jobs, their launches, their files and their projects."""

from fleet.jobs.models.estimates import MemoryEstimate
from fleet.jobs.models.files import Artifact, Upload
from fleet.jobs.models.jobs import Attempt, Decision, Event, Job, Sweep, Usage
from fleet.jobs.models.launches import Launch, Reservation
from fleet.jobs.models.projects import Membership, Project, ProjectPolicy

__all__ = ["Attempt", "Decision", "Event", "Job", "Launch", "Reservation", "Sweep", "Usage"]
__all__ += ["Artifact", "Membership", "MemoryEstimate", "Project", "ProjectPolicy", "Upload"]
