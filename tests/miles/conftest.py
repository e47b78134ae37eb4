import os
from pathlib import Path

import pytest


def path_in(variable, what):
    """A missing trainer is a failure, never a skip."""
    assert os.environ.get(variable), f"Set {variable} to {what}, as docs/miles.md describes."
    return Path(os.environ[variable]).absolute()


@pytest.fixture(scope="package")
def python():
    return path_in("ROLLOUT_MILES_PYTHON", "the interpreter that tests/miles/install.sh makes")


@pytest.fixture(scope="package")
def miles():
    return path_in("ROLLOUT_MILES_CHECKOUT", "a clone of Miles at v0.1.0")


@pytest.fixture(scope="package")
def slime():
    return path_in("ROLLOUT_SLIME_CHECKOUT", "a clone of slime at v0.3.1")
