"""Models of people, tokens, projects, secrets and notifications."""

from datetime import datetime

from pydantic import BaseModel, Field

from gpufleet.states import Role


class Identity(BaseModel):
    username: str
    admin: bool
    version: str
    server_time: datetime
    role: Role = Role.MEMBER


class LoginLink(BaseModel):
    url: str


class Person(BaseModel):
    username: str
    email: str
    role: Role
    active: bool
    max_priority: int
    last_login: datetime | None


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


class Project(BaseModel):
    name: str
    members_only: bool
    members: dict[str, Role]
    max_gpus: int | None
    max_cpus: int | None
    max_ram_mb: int | None
    max_jobs: int | None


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
