"""The choice of a transport by the name that the service gives, and the sender's use of one."""

import sys

import pytest
import torch

from rollout_service import engines
from rollout_service.errors import WeightsRefused
from rollout_service.protocol import EndTransfer, GetLayout, SetWeights, TransferPlan
from rollout_service.weights.format.checkpoints import LanguageModelChecker
from rollout_service.weights.send import transport
from rollout_service.weights.send.sender import TensorSender
from tests.support import families

RECORDING = """
connections = []

class Recording(list):
    send = list.extend

def connect(setup):
    connections.append(Recording())
    return connections[-1]
"""


class Link:
    """A service whose engines take tensors by the named transport, and stay in a group once they have joined it."""

    local_address = "127.0.0.1"

    def __init__(self, model, name):
        self.layout = LanguageModelChecker(str(model)).layout()
        self.name = name
        self.failure = None

    def call(self, call, _kind=None):
        if isinstance(call, GetLayout):
            return self.layout
        if isinstance(call, SetWeights):
            return TransferPlan(call.joined or call.rendezvous.name, 2, self.name)
        if isinstance(call, EndTransfer):
            self.failure = call.failure
        return 0


@pytest.fixture
def add_kind(tmp_path, monkeypatch):
    """Gives the package an engine kind `own`, whose transport has the given source."""

    def add(source):
        (tmp_path / "engines/own").mkdir(parents=True)
        (tmp_path / "engines/own/transport.py").write_text(source)
        monkeypatch.setattr(transport.resources, "files", lambda _: tmp_path)
        monkeypatch.setattr(engines, "__path__", [*engines.__path__, str(tmp_path / "engines")])

    yield add
    for name in ("rollout_service.engines.own", "rollout_service.engines.own.transport"):
        sys.modules.pop(name, None)


@pytest.fixture
def model(tiny_model):
    return families.trained(tiny_model, 0)


def test_a_kinds_own_transport_gets_the_tensors_and_is_kept(tiny_model, model, add_kind):
    sender = TensorSender(Link(tiny_model, "own"))
    add_kind(RECORDING)
    for version in (1, 2):
        sender.send(SetWeights(id="1", version=version), model, None)
    [sent] = sys.modules["rollout_service.engines.own.transport"].connections
    assert [name for name, _ in sent].count("model.norm.weight") == 2
    assert torch.equal(dict(sent)["model.norm.weight"], model.model.norm.weight)


def test_a_package_that_the_transport_lacks_is_named(tiny_model, model, add_kind):
    link = Link(tiny_model, "own")
    add_kind("import a_missing_communicator")
    with pytest.raises(WeightsRefused, match=r"a_missing_communicator.*as a folder"):
        TensorSender(link).send(SetWeights(id="1", version=1), model, None)
    assert "a_missing_communicator" in link.failure


@pytest.mark.parametrize("name", ["unknown", "kinds", "", "../weights/send", "own.own", "own\n"])
def test_any_other_name_is_refused_and_the_transfer_is_ended(tiny_model, model, name):
    link = Link(tiny_model, name)
    with pytest.raises(WeightsRefused, match="which this client does not have"):
        TensorSender(link).send(SetWeights(id="1", version=1), model, None)
    assert "does not have" in link.failure
