"""What the planner needs to know of a job that can share a base model."""

from dataclasses import dataclass

from gpufleet import schemas, trainer_versions

# Without an estimate, each further job is taken to add this share of what the first asks for.
GUESSED_SHARE = 0.1


@dataclass(frozen=True)
class Sharing:
    """A job that can run in one process with others, over one copy of a base model."""

    key: str
    """Equal for the jobs that can share a process."""
    memory: schemas.Memory | None
    """None until the estimate has come."""
    automatic: bool
    """Whether its memory was left to the estimate."""
    schedule: str
    trainer_version: int
    """The oldest that can train it."""

    def base_key(self, trainer_version: int) -> str:
        """Return the key of a base launch of this version, which may outlive its worker's upgrade."""
        is_first = trainer_version == trainer_versions.FIRST
        return self.key if is_first else f"{self.key[:60]}-{trainer_version}"

    @property
    def base_keys(self) -> list[str]:
        """List the keys of the base launches that could train it."""
        return list(map(self.base_key, range(self.trainer_version, trainer_versions.CURRENT + 1)))

    def state_mb(self, asked_mb: int) -> int:
        """Return what it adds: weights, gradients and two moments, of which the estimate has three."""
        if self.memory and self.memory.total_mb:
            return self.memory.adapter_mb * 4 // 3
        return int(asked_mb * GUESSED_SHARE)

    @property
    def activations_mb(self) -> int:
        """Return what fusing its batch adds. Over a split base, the trainer makes room itself."""
        return self.memory.activations_mb if self.memory and not self.memory.layout else 0

    @property
    def shared_mb(self) -> int:
        """Return what its process needs besides its own state, once its estimate has come."""
        assert self.memory
        if self.memory.layout:
            return self.memory.layout.least_mb - self.state_mb(0)
        return self.memory.weights_mb + self.memory.runtime_mb + self.memory.activations_mb

    @property
    def spare_mb(self) -> int:
        """Return what of its reservation could hold further adapters, at some cost in speed."""
        layout = self.memory and self.memory.layout
        return (layout.memory_mb - layout.least_mb) // 2 if layout else 0
