import pytest

from fleet.accounts.models import User
from fleet.inventory import history, loading
from fleet.jobs import sizing
from fleet.jobs.planning import snapshots
from tests.fleet.standins import Api, Host


@pytest.fixture(autouse=True)
def empty_server(db, settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path / "files"
    settings.ALLOWED_HOSTS = ["testserver"]
    snapshots.shared.cache_clear()
    loading.forget()
    sizing._sample_in.cache_clear()
    history._open.clear()


@pytest.fixture
def api():
    return Api(User.objects.create_superuser("root"))


@pytest.fixture
def person():
    return lambda name: Api(User.objects.create_user(name))


@pytest.fixture
def host(api):
    return lambda name="birch", cards=(), **reading: Host(api, name, cards, **reading)
