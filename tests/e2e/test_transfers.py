import hashlib
import os

from tests.support.relays import relay_to

MIB = 2**20


def test_large_files_get_through_a_link_that_keeps_breaking_without_starting_over(new_lab, tmp_path):
    """Up from the CLI, down to the worker, up from the worker and down to the CLI."""
    lab, data = new_lab(), os.urandom(24 * MIB)
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "big").write_bytes(data)
    with relay_to(lab.url, cut_after=10 * MIB) as relay:
        lab.add_worker("birch", "--server", relay.url)
        through = {"GPUFLEET_URL": relay.url, "GPUFLEET_TOKEN": lab.connection.token}
        lab.cli("run", "--code", tmp_path / "code", "--wait", 'cp big "$GPUFLEET_OUTPUT_DIR"', env=through)
        lab.cli("download", 1, "--out", tmp_path / "out", env=through)
    assert hashlib.sha256((tmp_path / "out" / "big").read_bytes()).digest() == hashlib.sha256(data).digest()
    assert relay.cuts >= 8 and relay.passed < 4 * len(data) * 1.5
