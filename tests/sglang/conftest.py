import os
import subprocess

import pytest


@pytest.fixture(scope="package")
def sglang_version():
    """A missing server is a failure, never a skip."""
    python = os.environ.get("ROLLOUT_SGLANG_PYTHON")
    assert python, "Run these tests with `make test-sglang`, which installs SGLang."
    code = "from importlib.metadata import version; print(version('sglang'))"
    return subprocess.check_output([python, "-c", code], text=True).strip()


@pytest.fixture(scope="package")
def engine(sglang_version):
    return {"kind": "sglang", "dtype": "float32"}
