import pytest

from fleet.accounts.models import User
from fleet.cluster import node_cache
from fleet.inventory import history, power_log
from fleet.planning import resource_requests, snapshots
from tests.fleet.clock import Clock
from tests.fleet.standins import Api, Host


@pytest.fixture(autouse=True)
def empty_server(db, settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path / "files"
    settings.ALLOWED_HOSTS = ["testserver"]
    snapshots.shared.cache_clear()
    node_cache.forget()
    resource_requests._sample_in.cache_clear()
    history._open.clear()
    power_log.take()


@pytest.fixture
def api():
    return Api(User.objects.create_superuser("root"))


@pytest.fixture
def person():
    return lambda name: Api(User.objects.create_user(name))


@pytest.fixture
def host(api):
    return lambda name="birch", cards=(), **reading: Host(api, name, cards, **reading)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)
