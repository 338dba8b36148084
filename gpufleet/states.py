"""The states and reasons that server, workers and clients share."""

from enum import StrEnum


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self not in (JobState.QUEUED, JobState.RUNNING)


class LaunchState(StrEnum):
    """What a node has been seen to do with a launch. It only ever moves down this list."""

    PENDING = "pending"
    PREPARING = "preparing"
    RUNNING = "running"
    EXITED = "exited"  # its processes are gone; its log and files are still on their way
    ENDED = "ended"

    @property
    def order(self) -> int:
        return list(LaunchState).index(self)


class NodeState(StrEnum):
    ONLINE = "online"
    OFFLINE = "offline"
    CORDONED = "cordoned"
    DRAINING = "draining"
    UNHEALTHY = "unhealthy"


class Role(StrEnum):
    """On the whole server, or in one project."""

    VIEWER = "viewer"
    MEMBER = "member"
    ADMIN = "admin"


class Reason(StrEnum):
    """Why a launch, an attempt or a job ended."""

    COMPLETED = "completed"
    STOPPED_EARLY = "stopped_early"
    RELEASED = "released"
    EXPIRED = "expired"
    EXIT_CODE = "exit_code"
    CUDA_OOM = "cuda_out_of_memory"
    HOST_OOM = "host_out_of_memory"
    VRAM_OVERRUN = "vram_overrun"
    TIME_LIMIT = "time_limit"
    SILENCE_LIMIT = "silence_limit"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    DRAINED = "drained"
    NODE_LOST = "node_lost"
    LEASE_EXPIRED = "lease_expired"
    SUPERVISOR_LOST = "supervisor_lost"
    SETUP_FAILED = "setup_failed"
    HANDED_BACK = "handed_back"
    NODE_FAULT = "node_fault"
    PEER_FAILED = "peer_failed"
    PARENT_FAILED = "parent_failed"
    BAD_ADAPTER = "bad_adapter"

    @property
    def is_success(self) -> bool:
        return self in (Reason.COMPLETED, Reason.STOPPED_EARLY, Reason.RELEASED, Reason.EXPIRED)

    @property
    def label(self) -> str:
        return self.value.replace("_", " ").replace("cuda", "CUDA").replace("vram", "VRAM")
