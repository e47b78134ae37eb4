"""The commands that the core gives the assembler. A ledger entry is a command too: it is to be journalled."""

from msgspec import Struct

from rollout_service.core.ledger import AnyEntry
from rollout_service.core.messages import (
    Abort,
    EngineInfo,
    Generate,
    PauseMode,
    Recall,
    Revision,
    TransferStep,
    Weights,
)
from rollout_service.errors import RolloutError
from rollout_service.records import Evaluation


class Send(Struct):
    """A command to pass a message to an engine's worker."""

    engine: int
    message: Generate | Abort | Recall


class Relay(Struct):
    """A command to have other engines make the tokens of samples that cannot leave their worker."""

    engine: int
    hosts: dict[int, int | None]  # by attempt. None: its own engine again


class Assemble(Struct):
    """A command to join samples that the queue holds into a group, with their advantages."""

    group_id: int
    ticket: int
    attempts: list[int]  # in the order of the group's samples
    advantages: list[float]
    rejected_for: str | None = None
    kept: bool = True  # whether it is for the trainer, as a filler is although it was rejected
    revisions: dict[int, Revision] = {}  # by attempt


class RunFilters(Struct):
    """A command to run users' filters and advantage function on a group. It is answered by `Filtered`."""

    group: Assemble


class ConnectTeacher(Struct):
    """A command to start a teacher's server, or to reach it. It is answered by `TeacherConnected`."""

    server: int


class ScoreTokens(Struct):
    """A command to have a teacher add its log-probs to a group in the queue. It is answered by `TokensScored`."""

    server: int
    group: Assemble


class RecordFailure(Struct, kw_only=True):
    """A command to write a failed group into the history, with whichever of its samples the queue holds."""

    group_id: int
    ticket: int
    reason: str
    cause: str
    revisions: dict[int, Revision] = {}  # by attempt


class RecordHeldOut(Struct, kw_only=True):
    """A command to write a scored or failed group of an evaluation into the history."""

    evaluation: str
    weights: Weights
    row: int
    attempts: list[int]  # of its samples, as far as they were sent
    reason: str | None
    cause: str | None
    first: bool  # of its round, so that what is left of an abandoned one can go
    last: bool
    revisions: dict[int, Revision] = {}  # by attempt


class RecordEvaluation(Struct):
    """A command to store the result of an evaluation. If no prompt could be scored, its `mean_reward` is NaN."""

    result: Evaluation
    lineage: int


class Connect(Struct):
    """A command to start an engine, or to reach it. It is answered by `EngineConnected`."""

    engine: int


class Load(Struct):
    """A command to have an engine load weights. It is answered by `EngineAnswered`."""

    engine: int
    weights: Weights


class BeginTransfer(Struct):
    """A command to have engines receive the trainer's tensors. Each engine answers with an `EngineAnswered`."""

    engines: dict[int, EngineInfo]
    weights: Weights


class SetPause(Struct):
    """A command to pause an engine, or with None, to resume it. It is answered by `EngineAnswered`."""

    engine: int
    mode: PauseMode | None


class Retire(Struct):
    """A command to close the link to an engine that has been drained."""

    engine: int


class Reply(Struct):
    """A command to answer a trainer's call, once the ledger entries before it are durable."""

    call: str
    result: object | RolloutError = None


class Warn(Struct):
    """A command to write a warning to the log."""

    text: str


Operation = Load | SetPause | TransferStep  # what an engine does one at a time, and answers with `EngineAnswered`
_ForAnEngine = Send | Relay | Connect | Load | BeginTransfer | SetPause | Retire
_ToBeStored = AnyEntry | RecordEvaluation | RecordFailure | RecordHeldOut
Command = _ToBeStored | _ForAnEngine | Assemble | RunFilters | ConnectTeacher | ScoreTokens | Reply | Warn
