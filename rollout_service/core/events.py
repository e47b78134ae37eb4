"""The events that the assembler gives the core, through `Run.handle`."""

from collections.abc import Sequence

from msgspec import Struct, field

from rollout_service.core.changes import Block
from rollout_service.core.messages import EngineInfo, SampleEvent, Weights
from rollout_service.errors import RolloutError
from rollout_service.protocol import Acknowledge, AddRows, Evaluate, Pause, Resume, SetWeights, Steer
from rollout_service.records import SampleAdvantage

TrainerCall = Acknowledge | SetWeights | Pause | Resume | Evaluate


class Tick(Struct):
    """The periodic event on which the core checks its timeouts and back-offs."""


class Crashed(Struct):
    """An error that the assembler cannot recover from, such as a journal that cannot be written."""

    error: RolloutError


class WeightsIdentity(Struct):
    """The fingerprint and digest of an update's weights, which the assembler reads from their files."""

    fingerprint: str = ""  # of their folder, or the name of their transfer
    digest: str = ""  # of their values
    partial: bool = False  # as in `Weights`
    adapter: str | None = None  # the name of its copy, if they are one
    starting_digest: str = ""  # that of the config's model, if the call is for the first version


class Called(Struct):
    """A call of the trainer. The core answers it with one `Reply`."""

    call: TrainerCall
    contents: WeightsIdentity = field(default_factory=WeightsIdentity)


class SteerRequested(Struct):
    """A call that steers the run, with the results of the assembler's checks. The core answers with one `Reply`."""

    call: Steer | AddRows
    block: Block | None = None  # the rows of an `AddRows`, checked and durable
    unusable: str | None = None  # why a `Steer` would leave a set with no row that can be used


class TensorsSent(Struct):
    """The digest of a transfer's tensors. It comes before engines take them up, so the core can still refuse them."""

    call: str
    digest: str


class UpdateProposed(Struct):
    """An update whose weights have not been read yet, so that the core can refuse a hopeless one at no cost."""

    call: SetWeights


class Filtered(Struct):
    """The answer to `RunFilters`: why the filters reject the group, or the error of one, or neither if it is kept."""

    group_id: int
    reason: str | None = None
    error: str | None = None
    advantages: list[SampleAdvantage] | None = None  # if the user's function gives them


class TeacherConnected(Struct):
    """News that a teacher's server is up, in answer to `ConnectTeacher`."""

    server: int


class TokensScored(Struct, kw_only=True):
    """The answer to `ScoreTokens`: each sample's reverse KL, or why the server cannot score this group."""

    server: int
    group_id: int
    kl: list[float] = []
    refusal: str | None = None


class TeacherDown(Struct, kw_only=True):
    """The loss of a teacher's server, at any time. Nothing more is heard from it until the next `ConnectTeacher`."""

    server: int
    cause: str
    fatal: bool = False  # starting it again would not help


class EngineAdded(Struct):
    """An engine that joins the run. They come in the order of their numbers, even those `drained` earlier."""

    engine: int
    drained: bool = False


class DrainRequested(Struct):
    """A call to drain an engine: it gets no new samples, and is retired once it has none."""

    engine: int


class EngineConnected(Struct):
    """News that an engine is up, in answer to `Connect`."""

    engine: int
    info: EngineInfo


class EngineReported(Struct):
    """A worker's events since its last report, in the order in which they happened."""

    engine: int
    samples: Sequence[SampleEvent]


class EngineAnswered(Struct):
    """The answer to `Load`, `BeginTransfer` or `SetPause` from an engine that lives, with the weights it has now."""

    engine: int
    loaded_weights: Weights | None
    refusal: str | None = None  # why it did not do as it was told


class EngineDown(Struct, kw_only=True):
    """The loss of an engine, at any time. Nothing more is heard from it until the next `Connect`."""

    engine: int
    cause: str
    fatal: bool = False  # starting it again would not help
    its_fault: bool = True  # and not its worker's, so one of its samples may be the cause


_OfAnEngine = EngineAdded | DrainRequested | EngineConnected | EngineReported | EngineAnswered | EngineDown
OfATeacher = TeacherConnected | TokensScored | TeacherDown
Event = Tick | Crashed | Called | SteerRequested | UpdateProposed | TensorsSent | Filtered | _OfAnEngine | OfATeacher
