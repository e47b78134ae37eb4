"""What the core asks of the actor around it."""

from dataclasses import dataclass

from rollout_service.core.ledger import AnyEntry
from rollout_service.core.messages import Abort, EngineInfo, Generate, PauseMode, Recall, Weights
from rollout_service.errors import RolloutError


@dataclass(slots=True)
class Send:
    engine: int
    message: Generate | Abort | Recall


@dataclass(slots=True)
class Relay:
    """These samples cannot leave their worker, which is to have other engines make their tokens."""

    engine: int
    hosts: dict[int, int | None]  # by request. None: its own engine again


@dataclass(slots=True)
class Assemble:
    """Join the samples that the queue holds for these requests into a group."""

    group_id: int
    ticket: int
    requests: list[int]
    advantages: list[float]
    rejected_for: str | None = None
    kept: bool = True  # for the trainer


@dataclass(slots=True)
class Judge:
    """Run a filter chain that has users' code in it."""

    group: Assemble


@dataclass(slots=True)
class Connect:
    """Start the engine, or reach it."""

    engine: int


@dataclass(slots=True)
class Load:
    engine: int
    weights: Weights


@dataclass(slots=True)
class BeginTransfer:
    """Have these engines receive the trainer's tensors."""

    engines: dict[int, EngineInfo]
    weights: Weights


@dataclass(slots=True)
class SetPause:
    engine: int
    mode: PauseMode | None


@dataclass(slots=True)
class Retire:
    """The engine has been drained, and is no longer part of the run."""

    engine: int


@dataclass(slots=True)
class Reply:
    """End a trainer's call, once the entries before it are durable."""

    call: str
    result: object | RolloutError = None


@dataclass(slots=True)
class Warn:
    text: str


_ForAnEngine = Send | Relay | Connect | Load | BeginTransfer | SetPause | Retire
Command = AnyEntry | _ForAnEngine | Assemble | Judge | Reply | Warn
