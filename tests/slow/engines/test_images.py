import pytest

from tests.support.image_runs import ImageRuns


@pytest.fixture(scope="module")
def engine():
    return {"kind": "transformers"}


class TestImages(ImageRuns):
    pass
