"""Models of people, tokens, projects, secrets and notifications."""

from datetime import datetime

from pydantic import BaseModel, Field

from gpufleet.states import Role


class Held(BaseModel):
    """What running jobs hold now. A share counts as its part of the card."""

    gpus: float = 0
    cpus: float = 0
    ram_mb: int = 0
    jobs: int = 0

    def __add__(self, other: "Held") -> "Held":
        return Held(**{name: amount + getattr(other, name) for name, amount in self})


class Limit(BaseModel):
    resource: str = Field(description="gpus, cpus, ram_mb or jobs.")
    most: float
    held: float = Field(description="By all the jobs that count against it.")


class _Pausing(BaseModel):
    paused_jobs: list[int] = Field([], description="After a change: the queued jobs that it paused.")
    notice: str = Field("", description="After a change: what else it did, to show to a person.")


class Identity(BaseModel):
    username: str
    admin: bool
    version: str
    server_time: datetime
    role: Role = Role.MEMBER
    held: Held = Held()
    limits: list[Limit] = Field([], description="Your own, over all projects.")


class LoginLink(BaseModel):
    url: str


class Person(_Pausing):
    username: str
    email: str
    role: Role
    active: bool
    max_priority: int
    last_login: datetime | None
    max_gpus: int | None = Field(None, description="The most cards that they hold at once, in all projects.")
    max_jobs: int | None = None
    held: Held = Held()
    limits: list[Limit] = []


class Invitation(Person):
    url: str = Field(description="It logs them in once, within a day.")


class Token(BaseModel):
    id: int
    name: str
    created_at: datetime
    expires_at: datetime | None
    last_used_at: datetime | None = Field(description="To within ten minutes.")
    read_only: bool = False
    project: str | None = Field(None, description="The one project whose jobs it reaches.")


class NewToken(Token):
    token: str = Field(description="It is shown only now.")


class AuditEntry(BaseModel):
    id: int
    at: datetime
    username: str
    text: str
    address: str


class Project(_Pausing):
    name: str
    members_only: bool
    members: dict[str, Role]
    max_gpus: int | None
    max_cpus: int | None
    max_ram_mb: int | None
    max_jobs: int | None
    draws_on: str = Field("", description="The project whose quota its jobs use: itself, or `default`.")
    held: Held = Field(Held(), description="By its own jobs.")
    limits: list[Limit] = Field([], description="Those of the quota that it draws on.")


class Merge(_Pausing):
    into: str
    applied: bool = False
    effects: list[str]
    exposes: list[str] = Field(description="Who can see or use more afterwards.")


class ProjectPolicy(BaseModel):
    create_by_naming: bool = Field(description="Whether a job may name a new project, which makes it.")


class Secret(BaseModel):
    name: str
    project: str | None = Field(description="Null for your own.")
    updated_at: datetime


class Destination(BaseModel):
    name: str
    service: str
    personal: bool = Field(description="Each person's messages go to an address of their own.")


class Subscription(BaseModel):
    notify: list[str]
    notify_on: list[str]
