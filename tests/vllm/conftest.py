import os

import pytest


@pytest.fixture(scope="package")
def engine():
    """The `engine` section for these tests. A missing server is a failure, never a skip."""
    assert os.environ.get("ROLLOUT_VLLM_PYTHON"), "Run these tests with `make test-vllm`, which installs vLLM."
    return {"kind": "vllm", "dtype": "float32"}
