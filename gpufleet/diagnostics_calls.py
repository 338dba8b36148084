"""The part of the Python client that tests nodes and their links."""

from collections.abc import Iterator, Sequence
from urllib.parse import quote

from gpufleet import schemas
from gpufleet.session import Session


def _path(node: str, tests: str) -> str:
    return f"/nodes/{quote(node, safe='')}/{tests}"


class DiagnosticsCalls(Session):
    def start_selftest(
        self, node: str, *, gpus: Sequence[int] = (), only: str | Sequence[str] = ()
    ) -> schemas.Job:
        """Queue a selftest of the node's free cards, or of `gpus` once those are free."""
        body = {"gpus": gpus, "only": only}
        return self.call(schemas.Job, "POST", _path(node, "selftests"), json=body)

    def selftests(self, node: str, *, job: int | None = None) -> Iterator[schemas.Selftest]:
        """Yield the reports of a node's selftests, newest first."""
        return self.items(schemas.Selftest, _path(node, "selftests"), job=job)

    def start_link_tests(
        self,
        node: str,
        peers: str | Sequence[str] = (),
        *,
        duration: str | None = None,
        timeout: str | None = None,
    ) -> list[schemas.Job]:
        """Queue a link test between the node and each peer; by default, each other node that is online."""
        body = {"peers": peers, "duration": duration, "timeout": timeout}
        return self.call(schemas.Page[schemas.Job], "POST", _path(node, "link-tests"), json=body).items

    def link_tests(
        self, node: str, *, latest: bool = False, job: int | None = None
    ) -> Iterator[schemas.LinkTest]:
        """Yield each direction of the link tests from and to a node, newest first."""
        return self.items(schemas.LinkTest, _path(node, "link-tests"), latest=latest, job=job)
