"""Building the guest's disk, and the root folders of its container images. All of it runs natively."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")
OF_THE_GUEST = (
    "linux-image-cloud-amd64 systemd-sysv dbus libpam-systemd openssh-server procps iproute2 sudo "
    "python3 '^docker[.]io$' docker-compose apparmor iptables podman crun uidmap catatonit fuse-overlayfs"
)
NETWORK = "[Match]\nName=e*\n[Network]\nAddress=10.0.2.15/24\nGateway=10.0.2.2\n"
# What docker/compose.yaml relies on in the official image: the first start makes the user and the database.
POSTGRES = """#!/bin/sh -e
if [ ! -e "$PGDATA/PG_VERSION" ]; then
    echo "$POSTGRES_PASSWORD" > /tmp/password
    initdb --no-sync --encoding UTF8 --username "$POSTGRES_USER" --pwfile /tmp/password
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
    echo "host all all all scram-sha-256" >> "$PGDATA/pg_hba.conf"
fi
exec postgres -h '*'
"""


def call(*words: object) -> None:
    subprocess.run([str(word) for word in words], check=True, stdout=subprocess.DEVNULL)


@dataclass(frozen=True)
class Builder:
    """Makes each thing in `folder` once, so that a second run starts at the boot."""

    folder: Path
    suite: str
    mirror: str | None

    def base(self) -> Path:
        """Return a minimal Debian that trusts the same certificates as this machine."""
        root = self.folder / "base"
        if not (self.folder / "base.tar").exists():
            if not (root / "etc/apt/sources.list").exists() or (root / "debootstrap").exists():
                call("debootstrap", "--variant=minbase", self.suite, root, *filter(None, [self.mirror]))
            _write(root / "etc/dpkg/dpkg.cfg.d/quick", "force-unsafe-io\npath-exclude=/usr/share/doc/*\n")
            _write(root / "usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n", 0o755)
            _write(root / "etc/pip.conf", "[global]\ntimeout = 180\n")
            for extra in Path("/usr/local/share/ca-certificates").glob("*.crt"):
                _write(root / extra.relative_to("/"), extra.read_text())
            _in_root(root, "apt-get clean")
            call("tar", "-C", root, "-cf", self.folder / "base.tar", ".")
        return root

    def services(self) -> Path:
        """Return an archive with Debian's PostgreSQL and Redis, which stands in for their official images."""
        archive = self.folder / "services.tar"
        if not archive.exists():
            root = self._with("services", "postgresql redis-server")
            _write(root / "usr/local/bin/start-postgres", POSTGRES, 0o755)
            _in_root(root, "install -d -m 700 -o postgres /var/lib/postgresql/data")
            call("tar", "-C", root, "-cf", archive, ".")
        return archive

    def guest(self, public_key: str, python: Path | None) -> tuple[Path, Path, Path]:
        """Return the guest's disk, kernel and initial RAM disk. `python` is a Python's folder, to copy in."""
        disk, root = self.folder / "disk.raw", self.folder / "guest"
        if not disk.exists():
            self._with("guest", OF_THE_GUEST)
            _in_root(root, "systemctl enable systemd-networkd && systemctl mask apt-daily.timer")
            _write(root / "etc/systemd/network/guest.network", NETWORK)
            _write(root / "etc/resolv.conf", "nameserver 10.0.2.3\n")
            _write(root / "etc/hostname", "guest\n")
            _write(root / "etc/hosts", "127.0.0.1 localhost guest\n")
            _write(root / "root/.ssh/authorized_keys", public_key, 0o600)
            if python:
                shutil.copytree(python, root / "opt/python", symlinks=True)
            call("mke2fs", "-q", "-t", "ext4", "-d", root, f"{disk}.new", "24G")
            os.rename(f"{disk}.new", disk)
        return disk, next(root.glob("boot/vmlinuz-*")), next(root.glob("boot/initrd.img-*"))

    def _with(self, name: str, packages: str) -> Path:
        root = self.folder / name
        shutil.rmtree(root, ignore_errors=True)
        call("cp", "-a", self.base(), root)
        install = f"apt-get install -y --no-install-recommends ca-certificates {packages}"
        _in_root(root, f"apt-get update && {install} && apt-get clean")
        return root


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def _in_root(root: Path, script: str) -> None:
    env = ["env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "DEBIAN_FRONTEND=noninteractive"]
    call(*env, "unshare", "--pid", "--fork", "--mount-proc", f"--root={root}", "sh", "-c", script)
