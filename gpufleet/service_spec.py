"""The sections of a job that listens on a port: a service, a TensorBoard or a model server."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from gpufleet.fields import ANY_CASE, Count, Ids, Line, Seconds, Strict, Text

PORT_VARIABLE = "PORT"
KEY_VARIABLE, KEY_HEADER = "GPUFLEET_SERVICE_KEY", "X-Gpufleet-Service-Key"
"""The secret that the server sends with each request, by which a job can refuse the host's other accounts."""
ADAPTER_HEADER = "X-Gpufleet-Adapter"
"""Tells a model server which adapter a request is for. Without it, the base model answers."""

Share = Annotated[Literal["owner", "project"], ANY_CASE]


class ServiceSpec(Strict):
    ready_path: Line | None = Field(
        None, description="It is ready once a GET of this succeeds. By default, once it listens."
    )
    ready_within: Seconds = Field(600, description="It fails if it is not ready by then.")
    share: Share = Field("owner", description="Who may use its address, besides the admins.")

    @field_validator("ready_path")
    @classmethod
    def _is_a_path(cls, path: str) -> str:
        if not (path.startswith("/") and path.isascii() and " " not in path):
            raise ValueError("must be a URL's path, such as /health")
        return path


class TensorboardSpec(Strict):
    jobs: Ids = Field(min_length=1, max_length=50, description="The jobs whose runs it shows.")


class ModelServerSpec(Strict):
    base_model: Text = Field(min_length=1, max_length=500)
    revision: Line | None = None
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], ANY_CASE] = "auto"
    quantize: Annotated[Literal["none", "4bit"], ANY_CASE] = "none"
    adapters: Ids = Field([], description="Loaded at its start. Others are loaded at their first request.")
    max_length: Count = Field(4096, ge=16, le=2**20, description="Of a prompt and its answer, in tokens.")
    max_batch: Count = Field(8, ge=1, le=256, description="How many requests it answers at once.")
    engine: Annotated[Literal["auto", "transformers", "vllm"], ANY_CASE] = "auto"
