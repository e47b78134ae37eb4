import pytest
import torch

from tests.gpu.one_gpu import as_another_host


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.fail("These tests need a GPU, and a torch that was built for it.")
    for name, value in as_another_host().items():
        monkeypatch.setenv(name, value)
