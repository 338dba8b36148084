"""Data sets in folders, and on a stand-in for the Hub."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from trainer.adapters import sources
from trainer.errors import TrainingError

FILES = {"README.md": b"", "main/test-0.jsonl": b"no", "main/train-0.jsonl": b"a", "main/train-1.jsonl": b"b"}
PRINT_FILES = """
import sys
from trainer.adapters.sources import files_of
print(*[path.read_text() for path in files_of(sys.argv[1], None)])
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.partition(f"/resolve/{'c' * 40}/")[2]
        listing = {"id": "lab/sums", "sha": "c" * 40, "siblings": [{"rfilename": name} for name in FILES]}
        self.body = FILES[name] if name else json.dumps(listing).encode()
        self.send_response(200 if "lab/sums" in self.path else 404)
        etag = hashlib.sha1(self.body).hexdigest()
        for header in {"ETag": etag, "X-Repo-Commit": "c" * 40, "Content-Length": len(self.body)}.items():
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)


@pytest.mark.slow
def test_a_hub_data_set_gives_its_train_split_and_the_cached_copy_once_the_hub_is_gone(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "PATH": os.environ["PATH"],
            "HF_HOME": str(tmp_path),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        }

        def fetch(name):
            command = [sys.executable, "-c", PRINT_FILES, f"hf://datasets/{name}"]
            return subprocess.run(command, env=env, capture_output=True, text=True)

        found, missing = fetch("lab/sums"), fetch("lab/other")
        hub.shutdown()
    assert fetch("lab/sums").stdout == "a b\n"
    assert found.stdout == "a b\n", found.stderr
    assert "can't fetch hf://datasets/lab/other" in missing.stderr


def test_a_folder_with_several_train_splits_asks_which(tmp_path):
    for name in ("main/train.csv", "socratic/train.csv", "socratic/validation.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(TrainingError, match="one of: main, socratic"):
        sources.files_of(".", tmp_path)
    assert sources.files_of("socratic", tmp_path) == [tmp_path / "socratic" / "train.csv"]


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        ("train.jsonl test.jsonl", None, "train.jsonl"),
        ("a.jsonl b.jsonl dev.jsonl", None, "a.jsonl b.jsonl"),
        ("train_1.csv train_2.csv valid.csv", None, "train_1.csv train_2.csv"),
        ("train_1.csv valid.csv", "validation", "valid.csv"),
        (
            "train/data-00000-of-00001.parquet test/data-00000-of-00001.parquet",
            "test",
            "test/data-00000-of-00001.parquet",
        ),
        (
            "train_prefs-00000-of-00001.parquet test_prefs-00000-of-00001.parquet",
            None,
            "train_prefs-00000-of-00001.parquet",
        ),
        ("alpaca.json dolly.json", "dolly", "dolly.json"),
    ],
)
def test_a_folders_splits_are_told_by_its_files_names(tmp_path, names, split, expected):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert sources.files_of(".", tmp_path, split) == [tmp_path / name for name in expected.split()]
