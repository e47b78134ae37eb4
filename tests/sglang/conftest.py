import os
import subprocess

import pytest

from tests.support import forking_sglang


@pytest.fixture(scope="package")
def sglang_version():
    """A missing server is a failure, never a skip."""
    python = os.environ.get("ROLLOUT_SGLANG_PYTHON")
    assert python, "Run these tests with `make test-sglang`, which installs SGLang."
    code = "from importlib.metadata import version; print(version('sglang'))"
    return subprocess.check_output([python, "-c", code], text=True).strip()


@pytest.fixture(scope="package")
def engine(sglang_version, tmp_path_factory):
    """It starts in half the time. The tests of the demo and of `selftest` start SGLang exactly as users do."""
    python = forking_sglang.interpreter(os.environ["ROLLOUT_SGLANG_PYTHON"], tmp_path_factory.mktemp("python"))
    return {"kind": "sglang", "dtype": "float32", "python": python}
