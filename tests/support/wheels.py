"""Packages made on the spot, so that a build needs no index or channel."""

import hashlib
import io
import json
import tarfile
import zipfile


def write_wheel(folder, version="1", text="NAME = 'labkit'"):
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"labkit-{version}-py3-none-any.whl", "w") as wheel:
        info = f"labkit-{version}.dist-info"
        wheel.writestr("labkit.py", text)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: labkit\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def write_conda_channel(folder):
    """A channel with one package, `labtool`, whose command prints its name."""
    (folder / "noarch").mkdir(parents=True)
    record = {
        "name": "labtool",
        "version": "1",
        "build": "0",
        "build_number": 0,
        "depends": [],
        "subdir": "noarch",
    }
    files = {
        "bin/labtool": "#!/bin/sh\necho labtool\n",
        "info/files": "bin/labtool\n",
        "info/index.json": json.dumps(record),
    }
    with tarfile.open(path := folder / "noarch/labtool-1-0.tar.bz2", "w:bz2") as package:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(text), 0o755
            package.addfile(entry, io.BytesIO(text.encode()))
    record |= {"sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "size": path.stat().st_size}
    (folder / "noarch/repodata.json").write_text(json.dumps({"packages": {path.name: record}}))
    return folder.as_uri()
