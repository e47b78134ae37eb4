"""The messages between a client and the service. docs/reference/http.md describes the routes."""

import os
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from rollout_service.errors import RolloutError, error_named
from rollout_service.records import BatchStats, Metrics
from rollout_service.wire import StoredGroup

PROTOCOL = "1"  # raised when a client and a service on either side of a change could no longer work together
PROTOCOL_HEADER = "Rollout-Protocol"  # on every answer in JSON
TOKEN_VARIABLE = "ROLLOUT_SERVICE_TOKEN"
MAX_ADAPTER_BYTES = 8 * 2**30
MAX_ROWS_BYTES = 256 * 2**20  # of one `AddRows`, as they are sent and as they are stored
TOO_MANY_ROWS = f"One call may add at most {MAX_ROWS_BYTES >> 20} MiB of rows. Add them in parts."
LARGE_INTEGER = 2  # the MessagePack extension type, in uploaded rows, for the digits of one that needs over 64 bits
MAX_WEIGHT = 1e12  # so that the sum of the sets' mixing ratios is finite
REMEMBERED_CALLS = 1024  # a client that repeats a call's id gets the first one's result
FOLDERS_ONLY = "This kind of engine takes weights from a folder, not as tensors."
CUMEM = "NCCL_CUMEM_ENABLE"  # a trainer and the engines must agree on this variable
ADDRESS_FILE = "address"  # in the run folder
Step = Annotated[int, Meta(ge=0, lt=2**31)]
_Upload = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
_Tokens = Annotated[int, Meta(ge=1, lt=2**31)]


def token_from_environment() -> str | None:
    return os.environ.get(TOKEN_VARIABLE, "").strip() or None


def token_folder() -> Path:
    """The private folder where this user's running services on this machine leave their tokens.

    No variable moves it: a service and its trainer often differ in `HOME`, `TMPDIR` and `XDG_RUNTIME_DIR`.
    """
    return Path(f"/tmp/rollout-service-{os.getuid()}")


class Problem(Struct):
    """An error on its way to a client, by the name of its class."""

    error: str
    message: str

    @classmethod
    def of(cls, error: RolloutError) -> "Problem":
        return cls(type(error).__name__, str(error))

    def exception(self) -> RolloutError:
        return error_named(self.error, self.message)


class PageQuery(Struct, forbid_unknown_fields=True):
    """The query of `GET /v1/batch`. `start` is the number of groups that the client has already."""

    step: Step
    start: Step = 0
    rank: Step = 0
    world_size: Annotated[int, Meta(ge=1)] = 1
    keep_groups: bool = False  # give each rank whole groups
    lineage: Step | None = None
    whole: bool = False  # wait until the batch is full
    rejected: bool = False  # the groups that were rejected or failed on the way to it, for an export
    compact: bool = False  # a group's prompt comes once, and a large row is left out of a rank's share
    wait: Annotated[float, Meta(ge=0, le=10)] = 1.0


class Page(Struct):
    """The next groups of a batch. `stats` and `metrics` come with its last page."""

    lineage: int
    groups: list[StoredGroup] = []
    stats: BatchStats | None = None
    loss_tokens: int = 0
    waiting_for: str | None = None
    # Seconds after which the client should give up, set while the batch waits for the trainer itself.
    timeout: float | None = field(default=None, name="patience")
    # The lengths of every rank's sequences, on a shard's last page, so that ranks make equally many micro-batches.
    lengths_by_rank: list[list[int]] | None = None
    shared_by_rank: list[list[int]] | None = None  # and the tokens that each of those shares with the one before it
    metrics: Metrics = {}
    # The rest is on the last page.
    packs: bool = False  # whether the model keeps the sequences of a packed row apart
    shares: bool = False  # whether `token_logprobs` reads its shared prefixes once
    temperature: float = 1.0  # of the log-probs of samples that have no `temperatures` of their own


class Call(Struct, kw_only=True, forbid_unknown_fields=True, tag_field="call"):
    """A request that changes the run. Repeating an `id` asks for the first request's result."""

    id: Annotated[str, Meta(min_length=1, max_length=64)]
    lineage: Step | None = None


class Acknowledge(Call, tag="ack"):
    step: Step


class Rendezvous(Struct, frozen=True, forbid_unknown_fields=True):
    """The address at which engines join the trainer's process group, and the group's name."""

    name: str
    address: str
    port: int
    backend: Literal["nccl", "gloo"]


class NcclSetup(Struct, frozen=True, kw_only=True):
    """The NCCL version, setting and GPUs of a trainer or an engine, which are compared before a broadcast."""

    version: str
    cumem: bool  # NCCL_CUMEM_ENABLE
    gpus: list[str]  # their UUIDs


class SetWeights(Call, tag="set_weights"):
    """Sets a version's weights: a folder, an uploaded adapter, a label, or tensors sent after the rendezvous."""

    version: Step
    rewind: bool = False
    path: str | None = None
    upload: _Upload | None = None
    label: str | None = None
    rendezvous: Rendezvous | None = None
    # The rest is for tensors.
    joined: str | None = None  # a process group that the trainer still has
    nccl: NcclSetup | None = None
    digest: str = ""  # if they could be read beforehand
    partial: bool = True  # whether they may leave out an optional part of the model


class GetLayout(Call, tag="get_layout"):
    """Asks for the starting model's `Layout`."""


class TensorSpec(Struct, frozen=True, array_like=True):
    """The name, dtype and shape of a tensor that is about to be sent. `dtype` is as in torch, such as `bfloat16`."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class SendTensors(Call, tag="send_tensors"):
    """Announces the tensors that the trainer broadcasts next."""

    transfer: str
    tensors: list[TensorSpec]


class EndTransfer(Call, tag="end_transfer"):
    """Ends a transfer of tensors. `failure` says why, if the trainer gave up before it had sent them all."""

    transfer: str
    failure: str | None = None
    digest: str = ""


class Pause(Call, tag="pause"):
    release_memory: bool = False


class Resume(Call, tag="resume"):
    pass


class Evaluate(Call, tag="evaluate"):
    name: str | None = None


class Leave(Call, tag="leave"):
    """Tells the service that the trainer has seen the end of the run and is closing."""


class AddEngine(Call, tag="add_engine"):
    url: str | None = None  # where the engines are attached


class DrainEngine(Call, tag="drain_engine"):
    engine: Step


class Steer(Call, tag="steer"):
    """Changes sets' mixing ratios and token limits, by set name. A bare limit applies to all training sets."""

    weights: dict[str, Annotated[float, Meta(ge=0, le=MAX_WEIGHT)]] = {}
    max_new_tokens: _Tokens | dict[str, _Tokens] = {}


class AddRows(Call, tag="add_rows"):
    """Adds uploaded rows to a training set. The answer is an `AddedRange`."""

    upload: _Upload
    name: str | None = None  # of the set
    file: str | None = None  # the upload's name, which tells its format. With None, it is a list in MessagePack


class AddedRange(Struct, frozen=True):
    """The rows that one `AddRows` added, whose prompt ids count up from `name:first`. The journal stores it."""

    name: str
    first: int
    rows: int


_TrainerCall = Acknowledge | SetWeights | GetLayout | SendTensors | EndTransfer | Pause | Resume | Evaluate | Leave
OperatorCall = AddEngine | DrainEngine | Steer | AddRows  # these need not come from the trainer
AnyCall = _TrainerCall | OperatorCall


class TransferPlan(Struct):
    """The answer to a `SetWeights` with a rendezvous: the process group to use, which may be the one `joined`."""

    group: str
    world_size: int
