"""Boot a Debian guest with systemd and cgroup v2, and check the worker, its containers and the images in it.

    python -m benchmarks.guest FOLDER [--torch-wheel FILE] [--only WORD...] [--keep]

It needs root, debootstrap, qemu-system-x86 and OpenSSH's client, and 20 GB in FOLDER. The guest is emulated
in software and has no card. The server runs on this machine. No image is pulled: all are made by debootstrap.
"""

import argparse
import contextlib
import shlex
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.guest import containers, images, unit
from benchmarks.guest.disk import Builder
from benchmarks.guest.machine import Guest
from benchmarks.guest.node import Node
from tests.support.lab import Lab


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="Where the guest's disk is kept between runs.")
    add("--suite", default="bookworm", help="The Debian release. The images are checked on bookworm only.")
    add("--mirror", help="A Debian mirror, in place of debootstrap's own.")
    add("--python", type=Path, help="The folder of a Python 3.11 or later, for a release that has none.")
    add("--torch-wheel", type=Path, help="A CPU build of the tested torch. The images' checks need it.")
    add("--build-natively", action="store_true", help="Build the images with Podman here: far quicker.")
    add("--install-with", default="", metavar="OPTIONS", help="More options for the install line.")
    add("--only", nargs="+", metavar="WORD", help="Run the checks whose names have one of these words.")
    add("--keep", action="store_true", help="Leave the guest up. The next run uses it, and shuts it down.")
    return parser.parse_args()


def list_checks(given: argparse.Namespace, node: Node, builder: Builder, index: str | None) -> list[partial]:
    options = ["--torch", "none", "--no-notebook", *shlex.split(given.install_with)]
    checks = [
        partial(unit.limits_hold, node),
        partial(unit.jobs_outlive_restarts, node),
        partial(unit.jobs_outlive_an_upgrade, node),
        partial(unit.a_unit_of_0_1_0_is_replaced_under_a_job, node),
        partial(unit.a_worker_without_root_gets_cgroups, node),
        partial(unit.shared_memory_is_no_room, node),
        partial(unit.doctor_warns_of_remove_ipc, node),
        partial(containers.a_job_runs_under_docker, node, builder),
        partial(containers.a_job_runs_under_rootless_podman, node, builder),
        partial(containers.engines_are_tried_with_a_card, node),
    ]
    if index and given.suite == "bookworm":
        checks += [
            partial(
                images.both_images_build, node.guest, builder, index, given.torch_wheel, given.build_natively
            ),
            partial(images.the_compose_stack_runs_a_job, node.guest, builder),
        ]
    chosen = [one for one in checks if any(word in one.func.__name__ for word in given.only or [""])]
    return [partial(unit.one_line_installs_a_worker, node, options), *chosen]


def passes(check: partial) -> bool:
    began_s, name = time.monotonic(), check.func.__name__.replace("_", " ")
    try:
        said, is_ok = check(), True
    except AssertionError:
        said, is_ok = traceback.format_exc(), False
    print(f"{'ok' if is_ok else 'FAILED'}  {name} ({time.monotonic() - began_s:.0f} s): {said}", flush=True)
    return is_ok


def main() -> None:
    given = parse()
    (folder := given.folder.resolve()).mkdir(parents=True, exist_ok=True)
    builder, guest = Builder(folder, given.suite, given.mirror), Guest(folder)
    with contextlib.ExitStack() as stack:
        if not given.keep:
            stack.callback(guest.shut_down)
        guest.boot(builder, given.python)
        print(guest.run("systemctl --version | head -n 1; uname -sr; stat -fc %T /sys/fs/cgroup"), flush=True)
        lab = stack.enter_context(Lab(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        guest.share_port(urlsplit(lab.url).port)
        index = given.torch_wheel and stack.enter_context(images.index_with(given.torch_wheel, guest))
        install, *others = list_checks(given, Node(guest, lab), builder, index)
        results = [passes(check) for check in others] if passes(install) else [False]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
