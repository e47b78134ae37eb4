import pytest

from tests.support.services import Service, attached, ray_head


@pytest.fixture(scope="package")
def cluster():
    """One Ray for all these tests saves seconds in each. Those under tests/slow start their own."""
    with ray_head("--include-dashboard=false") as (variables, _):
        yield variables


@pytest.fixture
def service_of(cluster, fake, tiny_model, tmp_path):
    def service_of(env=None, **changes):
        return Service(tmp_path, tiny_model, cluster | (env or {}), **{"engine": attached(fake)} | changes)

    return service_of
