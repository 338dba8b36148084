"""Link tests: each of two nodes connects to the other, as the parts of a job would."""

import json
import sys

from gpufleet.diagnostics_spec import REPORT_FILE
from worker.kinds.base import Kind, StagedLaunch


class LinkTest(Kind):
    def prepare(self, launch: StagedLaunch) -> list[str]:
        order, wanted = launch.order, launch.spec.link_test
        assert wanted
        settings = {"rank": order.rank, "addresses": order.node_addresses, "port": order.master_port}
        settings |= {"duration_s": wanted.duration, "timeout_s": wanted.timeout}
        (file := launch.folder.data / "link_test.json").write_text(json.dumps(settings))
        report = launch.folder.output / REPORT_FILE
        return [sys.executable, "-I", "-m", "worker.in_job.link_test", str(file), str(report)]


KIND = LinkTest()
