"""The sender's use of a transport."""

import pytest
import torch

from rollout_service.errors import WeightsRefused
from rollout_service.protocol import EndTransfer, GetLayout, SetWeights, TransferPlan
from rollout_service.weights.format.checkpoints import LanguageModelChecker
from rollout_service.weights.send import sender
from rollout_service.weights.send.sender import TensorSender
from tests.support import families
from tests.support.world import config_of


class Link:
    """A service whose engines stay in a group once they have joined it."""

    local_address = "127.0.0.1"

    def __init__(self, model):
        self.layout = LanguageModelChecker(str(model)).layout()
        self.failure = None

    def call(self, call, _kind=None):
        if isinstance(call, GetLayout):
            return self.layout
        if isinstance(call, SetWeights):
            return TransferPlan(call.joined or call.rendezvous.name, 2)
        if isinstance(call, EndTransfer):
            self.failure = call.failure
            self.digest = call.digest
        return 0


class Recording(list):
    send = list.extend
    abort = list.clear


@pytest.fixture
def connections(monkeypatch):
    """The transports that the sender has opened."""
    opened = []
    monkeypatch.setattr(sender, "ProcessGroup", lambda *_, **__: opened.append(Recording()) or opened[-1])
    return opened


@pytest.fixture
def model(tiny_model):
    return families.trained(tiny_model, 0)


def test_a_transport_gets_the_tensors_and_is_kept(tiny_model, model, connections):
    sending = TensorSender(Link(tiny_model))
    for version in (1, 2):
        sending.send(SetWeights(id="1", version=version), model, None)
    [sent] = connections
    assert [name for name, _ in sent].count("model.norm.weight") == 2
    assert torch.equal(dict(sent)["model.norm.weight"], model.model.norm.weight)


def test_a_transport_that_fails_ends_the_transfer_and_is_replaced(tiny_model, model, connections, monkeypatch):
    def fail(*_):
        raise WeightsRefused("a peer has left")

    link = Link(tiny_model)
    sending = TensorSender(link)
    monkeypatch.setattr(Recording, "send", fail)
    with pytest.raises(WeightsRefused, match="a peer has left"):
        sending.send(SetWeights(id="1", version=1), model, None)
    assert "a peer has left" in link.failure
    monkeypatch.setattr(Recording, "send", list.extend)
    sending.send(SetWeights(id="2", version=1), model, None)
    assert len(connections) == 2


def test_matrices_travel_in_the_engines_dtype_under_the_same_digest(tmp_path, connections):
    folder = families.published("qwen3_moe", tmp_path)
    model = families.trained(folder, 1)
    digests = []
    for dtype in (None, "bfloat16"):
        link = Link(folder)
        link.layout.dtype = dtype
        TensorSender(link).send(SetWeights(id="1", version=1), model, None)
        digests.append(link.digest)
    whole, rounded = map(dict, connections)
    kept = {name for name, tensor in rounded.items() if tensor.dtype == torch.float32}
    assert kept == {name for name in whole if "norm" in name or name.endswith("mlp.gate.weight")}
    assert all(torch.equal(tensor, whole[name].to(tensor.dtype)) for name, tensor in rounded.items())
    assert digests[0] == digests[1] != ""


@pytest.mark.parametrize(
    ("engine", "stored", "expected"),
    [
        ({"kind": "sglang"}, "bfloat16", "bfloat16"),
        ({"kind": "sglang"}, "float32", None),
        ({"kind": "vllm", "dtype": "float16"}, "bfloat16", "float16"),
        ({"kind": "sglang", "args": {"dtype": "float32"}}, "bfloat16", None),
        ({"kind": "sglang", "urls": ["http://127.0.0.1:1"]}, "bfloat16", None),
        ({"kind": "transformers"}, "bfloat16", None),
        ({"kind": "transformers", "dtype": "bfloat16"}, "float32", "bfloat16"),
    ],
)
def test_weights_are_rounded_only_if_the_engines_are_known_to_round_them(engine, stored, expected):
    assert config_of(engine=engine).engine.narrow_dtype(stored) == expected
