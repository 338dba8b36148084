"""Where this process's control groups are. `root` stands for /, so that tests can give a folder tree."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Group:
    version: int
    mount: Path
    folder: Path

    @cached_property
    def with_ancestors(self) -> list[Path]:
        return [path for path in (self.folder, *self.folder.parents) if path.is_relative_to(self.mount)]


def own_group(controller: str, root: Path = Path("/")) -> Group | None:
    """Find this process's group for a controller. Return None if it has none that is mounted here."""
    try:
        listed = (root / "proc/self/cgroup").read_bytes(), (root / "proc/self/mountinfo").read_bytes()
    except OSError:
        return None
    group = _find(controller, root, *listed)
    return group if group and group.folder.is_dir() else None


@lru_cache(maxsize=4)
def _find(controller: str, root: Path, cgroup: bytes, mountinfo: bytes) -> Group | None:
    memberships = [line.split(":", 2) for line in cgroup.decode(errors="replace").splitlines()]
    mounts = mountinfo.decode(errors="replace").splitlines()
    v1 = [path for _, controllers, path in memberships if controller in controllers.split(",")]
    v2 = [path for _, controllers, path in memberships if not controllers]
    if not v1 and not v2:
        return None
    own = PurePosixPath((v1 or v2)[0])
    for line in mounts:
        where, _, what = (part.split() for part in line.partition(" - "))
        matches = what[0] == ("cgroup" if v1 else "cgroup2") and (not v1 or controller in what[-1].split(","))
        if matches and own.is_relative_to(where[3]):
            mount = root / where[4].replace("\\040", " ").lstrip("/")
            folder = mount / own.relative_to(where[3])
            if ".." not in own.parts and folder.is_dir():
                return Group(1 if v1 else 2, mount, folder)
    return None
