"""The `environment` section of a job: the software that it runs in."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from gpufleet.errors import InvalidField
from gpufleet.fields import Line, Names, Strict

_KINDS = ("requirements", "pyproject", "venv", "conda", "image")
_Place = Annotated[Line, Field(min_length=1)]


class EnvironmentSpec(Strict):
    requirements: _Place | None = Field(None, description="A requirements file in the job's folder.")
    pyproject: _Place | None = Field(None, description="A pyproject.toml in the job's folder.")
    venv: _Place | None = Field(None, description="The path of a virtual environment on the hosts.")
    conda: _Place | None = Field(None, description="The name or path of a conda environment on the hosts.")
    image: _Place | None = Field(None, description="A container image, for Docker or Podman.")
    extras: Names = Field([], description="Of the pyproject's optional dependencies.")
    inherit: bool | None = Field(None, description="Build on top of the worker's own packages.")

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, data: Any) -> Any:
        if not isinstance(data, str):
            return data
        kind, colon, rest = (part.strip() for part in data.partition(":"))
        if colon and kind.lower() in _KINDS:
            return {kind.lower(): rest}
        if data.lower().endswith((".txt", ".in", ".toml")):
            return {"pyproject" if data.lower().endswith(".toml") else "requirements": data}
        if data.startswith("/"):
            return {"venv": data}
        raise ValueError(
            f"{data!r:.60} could be several things; write requirements.txt, pyproject.toml, "
            "/path/to/venv, conda:NAME or image:NAME"
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError(f"must have exactly one of {', '.join(_KINDS)}")
        if self.venv and not self.venv.startswith(("/", "~")):
            raise InvalidField(("venv", "must be an absolute path on the hosts"))
        if self.image and (self.image.startswith("-") or len(self.image.split()) > 1):
            raise InvalidField(("image", "is no image name; write one such as pytorch/pytorch:latest"))
        if self.extras and not self.pyproject:
            raise InvalidField(("extras", "go with pyproject; remove them"))
        if self.inherit is not None and not self.recipe:
            raise InvalidField(("inherit", "goes with requirements or pyproject; remove it"))
        return self

    @property
    def recipe(self) -> str | None:
        """Return the file that the environment is built from, if it is built."""
        return self.requirements or self.pyproject

    @property
    def needs_setup(self) -> bool:
        return bool(self.recipe or self.image)

    def __str__(self) -> str:
        return self.recipe or self.venv or (f"conda:{self.conda}" if self.conda else f"image:{self.image}")
