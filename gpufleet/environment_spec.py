"""The `environment` section of a job: the software that it runs in."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from gpufleet.errors import InvalidField
from gpufleet.fields import Line, Names, Strict

_BUILT = ("requirements", "pyproject", "uv_lock", "conda_file")
_KINDS = (*_BUILT, "venv", "conda", "image")
_BY_ENDING = {".txt": "requirements", ".in": "requirements", ".toml": "pyproject", "uv.lock": "uv_lock"}
_BY_ENDING |= {".yml": "conda_file", ".yaml": "conda_file"}
_Place = Annotated[Line, Field(min_length=1)]


class EnvironmentSpec(Strict):
    requirements: _Place | None = Field(None, description="A requirements file in the job's folder.")
    pyproject: _Place | None = Field(None, description="A pyproject.toml in the job's folder.")
    uv_lock: _Place | None = Field(None, description="A uv.lock in the job's folder.")
    conda_file: _Place | None = Field(None, description="An environment.yml in the job's folder.")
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
        if by_ending := [kind for ending, kind in _BY_ENDING.items() if data.lower().endswith(ending)]:
            return {by_ending[0]: data}
        if data.startswith("/"):
            return {"venv": data}
        raise ValueError(
            f"{data!r:.60} could be several things; write requirements.txt, pyproject.toml, "
            "uv.lock, environment.yml, /path/to/venv, conda:NAME or image:NAME"
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError(f"must have exactly one of {', '.join(_KINDS)}")
        if self.venv and not self.venv.startswith(("/", "~")):
            raise InvalidField(("venv", "must be an absolute path on the hosts"))
        if self.image and (self.image.startswith("-") or len(self.image.split()) > 1):
            raise InvalidField(("image", "is no image name; write one such as pytorch/pytorch:latest"))
        if self.extras and not (self.pyproject or self.uv_lock):
            raise InvalidField(("extras", "go with pyproject or uv_lock; remove them"))
        if self.inherit is not None and not self.recipe:
            raise InvalidField(("inherit", "is for an environment that is built; remove it"))
        return self

    @property
    def recipe(self) -> str | None:
        """Return the file that the environment is built from, if it is built."""
        return self.requirements or self.pyproject or self.uv_lock or self.conda_file

    @property
    def kind(self) -> str:
        return next(kind for kind in _KINDS if getattr(self, kind))

    @property
    def needs_setup(self) -> bool:
        return bool(self.recipe or self.image)

    def __str__(self) -> str:
        return self.recipe or self.venv or (f"conda:{self.conda}" if self.conda else f"image:{self.image}")
