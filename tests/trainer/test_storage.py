import pytest

from trainer import checkpoints
from trainer.store import packed

RECORDS = [b"first", b"", bytes(range(256))]


@pytest.fixture
def builds():
    def records(notes):
        records.count += 1
        yield from RECORDS
        notes["seen"] = len(RECORDS)

    records.count = 0
    return records


def test_samples_are_packed_once_for_each_key(builds):
    for key in ("a", "a", "b"):
        store = packed.cached(key, builds)
        assert (list(store), store.notes) == (RECORDS, {"seen": 3})
    assert builds.count == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b + b"\0", lambda b: b[1:], lambda b: b"x" + b, lambda b: b""]
)
def test_a_file_one_byte_short_or_long_is_noticed_and_rebuilt(builds, damage):
    path = packed.cached("a", builds).path
    path.write_bytes(damage(path.read_bytes()))
    assert list(packed.cached("a", builds)) == RECORDS
    assert builds.count == 2


def test_the_cache_drops_what_was_used_longest_ago(builds, monkeypatch):
    monkeypatch.setattr(packed, "CACHE_BYTES", 400)
    paths = [packed.cached(key, builds).path for key in "abc"]
    assert sum(path.exists() for path in paths) == 2 and paths[2].exists()


def save(top, step):
    with checkpoints.writing(top, step, {"step": step}) as folder:
        (folder / "weights").write_bytes(b"1234")


def test_only_the_newest_whole_checkpoint_is_kept_and_resumed(tmp_path):
    save(tmp_path, 9)
    save(tmp_path, 10)
    with pytest.raises(OSError), checkpoints.writing(tmp_path, 11, {"step": 11}):
        raise OSError("disk full")
    folder, state = checkpoints.latest(tmp_path)
    assert (state, list(tmp_path.glob("step-*"))) == ({"step": 10}, [folder])
    (folder / "weights").write_bytes(b"123")
    assert checkpoints.latest(tmp_path) is None
