"""Messages between a worker and the server.

Unknown fields are ignored and new ones have defaults, so the two sides may differ in version.
`PROTOCOL` rises only when that is not enough, and a server also serves workers of the one before.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, TypeVar
from uuid import UUID

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from gpufleet import trainer_versions
from gpufleet.fields import Slug
from gpufleet.states import LaunchState, Reason
from gpufleet.trainer_config import Answer, Question

T = TypeVar("T")
PROTOCOL = 2
# From this protocol on, a worker can use a Redis login that reaches its own queue alone.
OWN_LOGIN_SINCE = 2
LAUNCH_TASK = "gpufleet.launch"
STOP_TASK = "gpufleet.stop"
SYNC_TASK = "gpufleet.sync"
DIAL_TASK = "gpufleet.dial"
MACHINE_HEADER = "X-Gpufleet-Machine"
POLL_S = 25
MAX_METRICS_LINE = 64 * 1024
IDLE_BELOW_PCT = 2
# The key of the notice that a launch answers on its port, and the start of those that its owner is sent.
READY_NOTICE, WARNING_NOTICE = "ready", "warning: "


def _clean(limit: int) -> BeforeValidator:
    """Make a validator that mends odd text, such as a process's name, so it never fails a heartbeat."""
    return BeforeValidator(
        lambda text: str(text).encode(errors="replace").decode().replace("\0", " ")[:limit]
    )


Short = Annotated[str, _clean(200)]
Sentence = Annotated[str, _clean(2000)]
# The areas that a launch's files go to. EXAMPLES holds one file: a fine-tune's data as its model sees it.
OUTPUT, WORKDIR, EXAMPLES = "output", "workdir", "examples"
# A checkpoint's files gather in an area of their own, which is sealed once all have arrived.
AREA_PATTERN = f"^({OUTPUT}|{WORKDIR}|{EXAMPLES}|draft-[0-9a-f]{{12}})$"
# A launch's drafts sort by age. This one is its checkpoint folder as the job left it.
LAST_DRAFT = "draft-ffffffffffff"
# Files up to this size travel many to a request.
SMALL_FILE_BYTES = 256 * 1024
MOST_REMOVED = 5000
BATCH_FILES, BATCH_BYTES = 500, 2 * 1024**2
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


def in_batches(items: Iterable[T], size_of: Callable[[T], int], most_bytes: int) -> Iterator[list[T]]:
    """Group files so that each group has BATCH_FILES at most, and ends once it has `most_bytes`."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == BATCH_FILES or size >= most_bytes:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def queue_name(node_id: int) -> str:
    return f"node.{node_id}"


# Fields whose key on the wire is not their name. Workers and servers of other versions know these keys.
_KEYS = {
    "base_launch": "carrier",
    "attached_launches": "riders",
    "early_stopping_group": "contest",
    "peer_losses": "rivals",
    "estimate_requests": "inquiries",
}


class Message(BaseModel):
    model_config = ConfigDict(
        ser_json_bytes="base64",
        val_json_bytes="base64",
        alias_generator=lambda name: _KEYS.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Enrolment(Message):
    protocol: int
    name: Slug
    # The worker makes its own credential and stores it first, so a lost reply can be asked for again.
    credential: str = Field(min_length=32, max_length=200)


class Enrolled(Message):
    name: str


class GpuProcess(Message):
    pid: int | None
    vram_mb: int | None
    user: Short = ""
    command: Short = ""
    launch: UUID | None = None
    computes: bool = Field(False, description="It uses CUDA, and draws nothing.")


class CardReading(Message):
    uuid: Short = Field(description="Empty if the card no longer answers; it is then known by its index.")
    index: int
    type: Short = ""
    unified: bool = False
    mig_parent: Short = Field("", description="For a MIG slice, the UUID of its card.")
    simulated: bool = False
    has_bf16: bool = True
    compute_capability: tuple[int, int] | None = None
    cuda_name: Short = Field("", description="What selects it in CUDA_VISIBLE_DEVICES, if its index doesn't.")
    # These stay on the worker, which finds `cuda_name` with them.
    pci_address: tuple[int, ...] = Field((), exclude=True)
    parent_index: int | None = Field(None, exclude=True)
    is_counted_by_cuda: bool = Field(True, exclude=True)
    vram_driver_mb: int = Field(0, description="What the driver keeps for itself: neither used nor free.")
    vram_total_mb: int | None = None
    vram_used_mb: int | None = None
    utilization_pct: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    problem: Sentence = ""
    processes: list[GpuProcess] = []
    attributed: bool = Field(True, description="False if the card's memory can't be traced to processes.")

    @property
    def visible_as(self) -> str:
        return self.cuda_name or (self.uuid if self.mig_parent else str(self.index))


class HostReading(Message):
    cpus: float
    cpu_pct: float | None = None
    ram_total_mb: int | None = None
    ram_available_mb: int | None = None
    ram_free_mb: int | None = None
    disk_free_mb: int | None = None
    disk_total_mb: int | None = None
    driver: Short = ""
    problem: Sentence = ""
    withheld: list[Short] = Field([], description="The UUIDs of the cards that the worker does not offer.")
    cards: list[CardReading] | None = Field(description="None while the driver can't list them.")


class Training(Message):
    """What the worker found when it ran a kernel of torch's on each card."""

    torch: Short = Field("", description="Its version, if it can be imported.")
    problem: Sentence = Field("", description="Why nothing can train here, not even on the CPU.")
    cards: dict[Short, Sentence] = Field({}, description="By UUID, why each card that can't train can't.")
    remedy: Sentence = ""
    untried: list[Short] = Field([], description="The UUIDs of the cards that have yet to be tried.")


class UpgradeResult(Message):
    id: Short
    problem: Sentence = Field("", description="Empty if it succeeded.")


class HostFacts(Message):
    hostname: Short
    address: Short
    version: Short
    enforcement: Short
    can_train: bool = True
    training: Training = Training()
    build: Short = Field("", description="The digest of its code, if the server's installer put it there.")
    takes_upgrades: bool = False
    upgraded: UpgradeResult | None = Field(None, description="Of its latest upgrade that has ended.")
    keeps_workdir: bool = Field(False, description="It sends manifests, and so keeps working folders.")
    trainer_version: int = Field(trainer_versions.FIRST, ge=trainer_versions.FIRST)
    containers: Short = Field("", description="Docker or Podman, if it has one.")
    containers_get_cards: bool = True
    containers_problem: Sentence = ""
    builds_conda: bool = False
    opens_tunnels: bool = False
    has_jupyter: bool = False
    runs_tests: bool = Field(False, description="It takes selftests and link tests.")
    models: list[Short] = Field([], max_length=1000, description="The base models in its cache.")
    isolates_everyone: bool = False
    isolated_users: list[Short] = []
    time_zone: Short = Field("", description="The host's own, such as Europe/Berlin.")
    data_paths: dict[Sentence, bool] = Field(
        {}, description="Whether it has each path that it was asked about."
    )


class Chunk(Message):
    offset: int = Field(ge=0)
    data: bytes = b""
    size: int = Field(ge=0, description="How long the stream is so far.")


class Notice(Message):
    key: Short = Field(description="The same key is stored once, however often it is sent.")
    text: Sentence


class Ending(Message):
    reason: Reason
    exit_code: int | None = None
    detail: Sentence = ""
    duration_s: float | None = None


class Kept(Message):
    """The files of a launch that were not sent, and stay on its host."""

    files: int = Field(ge=0)
    size_bytes: int = Field(ge=0)
    for_s: float = Field(ge=0, le=1e10)


class LaunchReport(Message):
    id: UUID
    state: LaunchState
    age_s: float | None = Field(None, description="Since its process started; clocks need not agree.")
    log: Chunk
    metrics: Chunk
    setup: Chunk = Chunk(offset=0, size=0)
    notices: list[Notice] = []
    ending: Ending | None = None
    kept: Kept | None = None
    stuck: Sentence = ""
    ram_mb: int | None = None
    peak_ram_mb: int | None = None
    peak_vram_mb: int | None = None


class Sync(Message):
    protocol: int
    facts: HostFacts | None = Field(None, description="Left out while they are as last sent.")
    reading: HostReading
    launches: list[LaunchReport]
    answers: dict[int, Answer] = {}


class Wanted(Message):
    id: UUID
    stop: Reason | None
    log_offset: int
    metrics_offset: int
    setup_offset: int = 0
    peer_losses: dict[str, dict[str, float]] = Field({}, description="In a sweep: by rung, each job's loss.")
    time_limit_s: float | None = Field(None, description="As it is now, which may be edited; 0 for none.")


class EstimateRequest(Message):
    """Asks the node to estimate an adapter's memory."""

    id: int
    owner: str
    env: dict[str, str] = Field(repr=False)
    question: Question


class SyncReply(Message):
    interval_s: float
    least_gap_s: float = Field(0, description="Before a sync that would bring only more output.")
    queue: str
    broker_url: str | None = Field(description="None if the server is its own broker.")
    launches: list[Wanted] = Field(description="All that the node should have. Any other is stopped.")
    estimate_requests: list[EstimateRequest] = []
    takes_manifests: bool = False
    upgrade: str = Field("", description="The id of the upgrade that the worker is to carry out now.")
    fetches: list[UUID] = Field([], description="Ended launches whose kept files someone has asked for.")
    data_paths: list[str] = Field([], description="Paths of data sets, to look for.")


class Claim(Message):
    nonce: str = Field(min_length=8, max_length=64)


class Readiness(Message):
    waiting_for: list[str] = Field(description="The nodes of a gang that are not ready to start yet.")


class CardShare(Message):
    uuid: str
    vram_mb: int | None
    whole: bool
    needs_free_mb: int


class File(Message):
    path: str = Field(max_length=1200, description="In an order, within the launch's work folder.")
    sha256: Sha256
    size: int | None = Field(None, ge=0, lt=2**62)
    executable: bool = False
    modified_ns: int | None = Field(None, ge=0, lt=2**63)
    link: str = Field("", max_length=1000, description="Where it leads, if it is a symbolic link.")
    real_path: str = Field("", max_length=4000, description="Percent-encoded, if `path` had to be escaped.")
    borrowed: bool = Field(False, description="Another node of the job wrote it.")


class Manifest(Message):
    """A batch of an area's files. The server registers those whose bytes it has, or finds in `contents`."""

    files: list[File] = Field(max_length=BATCH_FILES)
    contents: list[bytes] = Field([], max_length=BATCH_FILES)
    bytes_to_come: int = Field(0, ge=0, description="In the first batch: the size of the whole area.")


class Hashes(Message):
    hashes: list[Sha256] = Field(max_length=BATCH_FILES)


class Contents(Message):
    contents: list[bytes]


class Seal(Message):
    files: int | None = Field(None, description="How many the area has. A worker of 0.1.0 doesn't say.")
    folder: Short = Field("", description="Of a checkpoint that is sent while the job runs: its subfolder.")
    removed: list[str] = Field([], max_length=MOST_REMOVED, description="Of a working folder: deleted code.")


class GangOutcome(Message):
    failed: bool | None = Field(description="None while other parts still run.")


class Fetched(Message):
    """Ends a fetch of kept files."""

    left: Kept | None
    problem: Sentence = ""


class Order(Message):
    """What a launch runs."""

    job_id: int
    attempt: int
    owner: str
    spec: dict[str, Any]
    cpus: float
    ram_mb: int | None
    caps_ram: bool = Field(True, description="False if ram_mb is only an estimate.")
    cards: list[CardShare]
    lease_s: float | None
    rank: int
    nodes: int
    master_address: str
    master_port: int
    node_names: list[str] = []
    node_addresses: list[str] = Field([], description="Of a gang's nodes, by rank.")
    key: str = Field("", description="The secret by which a gang's parts know each other.")
    files: list[File] = Field([], description="Its checkpoint, and its parents' outputs.")
    attached_launches: int = Field(
        0, description="Above 0: it holds a base model for this many adapter jobs."
    )
    base_launch: UUID | None = Field(None, description="The launch that holds this adapter job's base model.")
    early_stopping_group: str | None = None
    secrets: dict[str, str] = Field({}, repr=False)
    datasets: dict[str, str] = Field({}, description="Where each lies on this node.")
    file_names: dict[str, str] = Field({}, description="By ref, the name that an uploaded file had.")
    removed: list[str] = Field([], description="Files of its code that an earlier attempt deleted.")
    array_job_id: int | None = Field(None, description="Of a task of a Slurm array: its first job.")
    workdir_limit_bytes: int = 10 * 1024**3
    keep_on_host_s: float = 14 * 86400

    @property
    def ram_cap_mb(self) -> int | None:
        return self.ram_mb if self.caps_ram else None
