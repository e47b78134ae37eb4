"""What is checked before a broadcast by NCCL. No GPU is needed, so none of it shows that NCCL then works."""

import asyncio
import datetime
import os
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from rollout_service.core.messages import EngineInfo, Weights
from rollout_service.engines.tokens.nccl_probe import nccl_setup_of
from rollout_service.errors import WeightsRefused
from rollout_service.protocol import NcclSetup, Rendezvous, SetWeights
from rollout_service.weights.format.layout import Layout
from rollout_service.weights.receive.transfer import TensorTransfer
from rollout_service.weights.send import process_group

RENDEZVOUS = Rendezvous(name="g", address="127.0.0.1", port=1, backend="nccl")
PRETEND_TORCH = """
from types import SimpleNamespace as N
print("a library's greeting")
cuda = N(device_count=lambda: 2, get_device_properties=lambda i: N(uuid=i + 4), nccl=N(version=lambda: (2, 28, 9)))
"""


def setup(*gpus, version="2.28.9", cumem=False):
    return NcclSetup(version=version, cumem=cumem, gpus=list(gpus))


class Link:
    """It has no `begin_transfer`, so it fails a test in which an engine would halt."""

    def __init__(self, index):
        self.index, self.session = index, str(index)

    def start(self, operation):
        self.task = asyncio.create_task(operation())

    def finish(self, answer):
        self.answer = answer


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"nccl": setup("c", version="2.30.1")}, "NCCL 2.28.9 and engine 1 has 2.30.1"),
        ({"nccl": setup("c", cumem=True)}, "Start the trainer with NCCL_CUMEM_ENABLE=1"),
        ({"nccl": setup("c", "a")}, "the trainer and engine 1 share a GPU"),
        ({"nccl": setup("b")}, "engine 0 and engine 1 share a GPU"),
        ({"device": "cpu"}, "send CPU tensors"),
        ({"no_tensors": "uses data parallelism"}, "engine 1 uses data parallelism"),
    ],
)
async def test_a_broadcast_that_cannot_work_is_refused_before_any_engine_halts(second, words):
    call = SetWeights(id="c", version=1, rendezvous=RENDEZVOUS, nccl=setup("a"))
    first = EngineInfo(1, Weights(0), device="cuda", nccl=setup("b"))
    engines = {Link(0): first, Link(1): EngineInfo(1, Weights(0), **{"device": "cuda"} | second)}
    TensorTransfer(call, Layout({}, {}), 1).begin(engines, Weights(1), None)
    for link in engines:
        await link.task
        assert words in link.answer.refusal
        assert link.answer.loaded_weights == Weights(0)


async def test_an_engines_setup_is_read_from_its_own_interpreter(tmp_path):
    (tmp_path / "torch.py").write_text(PRETEND_TORCH)
    server = SimpleNamespace(python=sys.executable, environment={"PYTHONPATH": str(tmp_path)})
    assert await nccl_setup_of(server) == setup("4", "5")
    (tmp_path / "torch.py").write_text("raise SystemExit(1)")
    assert await nccl_setup_of(server) is None


@pytest.mark.parametrize("nccl_has_started", [False, True])
def test_the_trainer_takes_the_engines_setting_while_it_still_can(nccl_has_started, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 28, 9))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: nccl_has_started)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: "cuda:nccl")
    assert process_group.nccl_setup(torch.device("cuda", 0)) == setup("a", cumem=nccl_has_started)


def test_only_our_group_is_told_to_outlive_a_peer(monkeypatch):
    seen = []

    class Group:
        Options = SimpleNamespace

        def __init__(self, *_):
            seen.append(os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"])

    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Group, raising=False)
    process_group.ProcessGroup(torch.distributed.HashStore(), RENDEZVOUS, rank=0, world_size=2)
    assert (seen, os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]) == (["2"], "1")


class Unjoined:
    """As NCCL's group is while a member stays away: its first broadcast blocks, whatever the timeout."""

    Options = SimpleNamespace
    joined = threading.Event()

    def __init__(self, *_):
        pass

    def broadcast(self, _):
        self.joined.wait()
        raise RuntimeError("aborted")


def test_a_first_broadcast_that_nobody_joins_is_refused(monkeypatch):
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Unjoined, raising=False)
    monkeypatch.setattr(process_group, "TIMEOUT", datetime.timedelta(seconds=0.1))
    group = process_group.ProcessGroup(torch.distributed.HashStore(), RENDEZVOUS, rank=0, world_size=2)
    with pytest.raises(WeightsRefused, match=r"did not take part within 0\.1 s"):
        group.broadcast([torch.ones(1)])
    Unjoined.joined.set()
