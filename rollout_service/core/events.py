"""What the actor around the core tells it, through `Run.handle`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from rollout_service.core.changes import Block
from rollout_service.core.messages import EngineInfo, SampleEvent, Weights
from rollout_service.errors import RolloutError
from rollout_service.protocol import Acknowledge, AddRows, Evaluate, Pause, Resume, SetWeights, Steer
from rollout_service.records import SampleAdvantage

TrainerCall = Acknowledge | SetWeights | Pause | Resume | Evaluate


@dataclass(slots=True)
class Tick:
    """Time has passed. Deadlines are only as exact as ticks are frequent."""


@dataclass(slots=True)
class Crashed:
    """The actor cannot go on, as when the journal cannot be written."""

    error: RolloutError


@dataclass(slots=True)
class WeightsIdentity:
    """What the actor has found out about the weights of a `SetWeights`."""

    fingerprint: str = ""  # of their folder, or the name of their transfer
    _: KW_ONLY
    digest: str = ""  # of their values
    partial: bool = False  # as in `Weights`
    adapter: str | None = None  # the name of its copy, if they are one
    starting_digest: str = ""  # that of the config's model, if the call is for the first version


@dataclass(slots=True)
class Called:
    """It ends in one `Reply`."""

    call: TrainerCall
    contents: WeightsIdentity = field(default_factory=WeightsIdentity)


@dataclass(slots=True)
class SteerRequested:
    """A call that changes the run, with what the actor has found out about it. It ends in one `Reply`."""

    call: Steer | AddRows
    _: KW_ONLY
    block: Block | None = None  # the rows of an `AddRows`, checked and durable
    unusable: str | None = None  # why a `Steer` would leave a set with no row that can be used


@dataclass(slots=True)
class TensorsSent:
    """Comes before engines take up the tensors of this call, so that other weights under an old version are refused."""

    call: str
    digest: str


@dataclass(slots=True)
class UpdateProposed:
    """Comes before the actor spends any time on the call's weights, so that a hopeless call can be refused."""

    call: SetWeights


@dataclass(slots=True)
class Judged:
    """The answer to `Judge`: why the filters reject the group, or the error of one, or neither if it is kept."""

    group_id: int
    reason: str | None
    error: str | None
    advantages: list[SampleAdvantage] | None = None  # if the user's function gives them


@dataclass(slots=True)
class TeacherConnected:
    """The answer to `ConnectTeacher`."""

    server: int


@dataclass(slots=True, kw_only=True)
class TokensScored:
    """The answer to `ScoreTokens`: each sample's reverse KL, or why the server cannot score this group."""

    server: int
    group_id: int
    kl: list[float] = field(default_factory=list)
    refusal: str | None = None


@dataclass(slots=True, kw_only=True)
class TeacherDown:
    """It may come in place of either answer. Nothing more is heard from the server until the next `ConnectTeacher`."""

    server: int
    cause: str
    fatal: bool = False  # starting it again would not help


@dataclass(slots=True)
class EngineAdded:
    """Engines are added in the order of their numbers. One that an earlier assembler `drained` keeps its number."""

    engine: int
    drained: bool = False


@dataclass(slots=True)
class DrainRequested:
    """The engine is to get no new samples, and be retired once it has none."""

    engine: int


@dataclass(slots=True)
class EngineConnected:
    """The answer to `Connect`."""

    engine: int
    info: EngineInfo


@dataclass(slots=True)
class EngineReported:
    """What a worker has gathered since its last report, in the order in which it happened."""

    engine: int
    samples: Sequence[SampleEvent]


@dataclass(slots=True)
class EngineAnswered:
    """The answer to `Load`, `BeginTransfer` or `SetPause` from an engine that lives, with the weights it has now."""

    engine: int
    loaded_weights: Weights | None
    refusal: str | None = None  # why it did not do as it was told


@dataclass(slots=True, kw_only=True)
class EngineDown:
    """It may come in place of any answer. Nothing more is heard from the engine until the next `Connect`."""

    engine: int
    cause: str
    fatal: bool = False  # starting it again would not help
    its_fault: bool = True  # and not its worker's, so one of its samples may be the cause


_OfAnEngine = EngineAdded | DrainRequested | EngineConnected | EngineReported | EngineAnswered | EngineDown
OfATeacher = TeacherConnected | TokensScored | TeacherDown
Event = Tick | Crashed | Called | SteerRequested | UpdateProposed | TensorsSent | Judged | _OfAnEngine | OfATeacher
