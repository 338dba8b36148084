"""Small disks in memory, which a test may fill."""

import contextlib
import subprocess


@contextlib.contextmanager
def small_disk(folder, size_mb):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size_mb}m,mode=755", "small", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder])


def fill(folder):
    """Returns the file to delete."""
    filler = folder / "filler"
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=1M"], capture_output=True)
    return filler
