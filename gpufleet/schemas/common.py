"""Models that many routes share: pages, errors and uploads."""

from typing import Generic, TypeVar

from pydantic import BaseModel, Field

T = TypeVar("T")


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None = Field(description="Pass as cursor for the next page; null on the last.")


class Problem(BaseModel):
    field: str
    message: str


class Error(BaseModel):
    detail: str
    errors: list[Problem] = []


class Upload(BaseModel):
    ref: str = Field(description="Give this as a job's code, or as an adapter's data or chat template.")
    sha256: str
    size_bytes: int
