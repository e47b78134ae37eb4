"""A user's agent function: how it is called, and how its result is read."""

import traceback

import msgspec
from msgspec import Struct

from rollout_service import wire
from rollout_service.config.functions import FunctionConfig
from rollout_service.errors import ConfigError, describe, encodable
from rollout_service.rewards.forms.form import Scores, scores_in
from rollout_service.usercode.job import JobError, PlayerTraits
from rollout_service.usercode.loading import check_call, is_async, is_required, resolve, wanted_of

TRACE_CHARACTERS = 2**14
_OFFERED = ("base_url", "api_key", "prompt", "answer", "metadata", "seed")


class Access(Struct):
    """What one episode is given beside its row."""

    url: str  # of the routes, without /v1
    key: str
    seed: int


class AgentResult(Struct):
    """What an agent gave, or why it gave nothing."""

    scores: Scores | None = None
    answer: str | None = None
    error: str | None = None  # in words that follow "the agent"
    trace: str = ""  # of that error, for the log
    killed: bool = False  # by what need not be its own fault, such as a node that is out of memory


class AgentFunction:
    """Making one imports it, and raises `ConfigError` if it cannot be called."""

    def __init__(self, code: FunctionConfig, *, shares_a_process: bool) -> None:
        self._args = code.args
        try:
            self._function = resolve(code, built_in={})
        except ConfigError as error:
            raise ConfigError(f"agent: {error}") from None
        self._wanted = wanted_of(self._function, _OFFERED, code)
        try:
            check_call(self._function, code, **dict.fromkeys(self._wanted))
        except ConfigError as error:
            raise ConfigError(f"agent: {error} An agent is given {', '.join(_OFFERED)}, and its `args`.") from None
        if shares_a_process and not (is_async(self._function) and {"base_url", "api_key"} <= set(self._wanted)):
            raise ConfigError("agent.processes is for an async function that takes base_url and api_key.")
        self.traits = PlayerTraits(needs_answer="answer" in self._wanted and is_required(self._function, "answer"))

    def __call__(self, access: Access, row: bytes) -> object:
        offered = msgspec.structs.asdict(wire.decode_row(row))
        offered |= {"base_url": f"{access.url}/v1", "api_key": access.key, "seed": access.seed}
        return self._function(**{name: offered[name] for name in self._wanted}, **self._args)


def result_of(returned: object) -> AgentResult:
    """Raises `JobError` for what an agent may not return."""
    if returned is None or isinstance(returned, str):
        return AgentResult(answer=returned and encodable(returned))
    return AgentResult(scores=scores_in(returned))


def failure_of(error: BaseException) -> AgentResult:
    if isinstance(error, JobError):
        return AgentResult(error=str(error))
    trace = "".join(traceback.format_exception(error))[-TRACE_CHARACTERS:]
    return AgentResult(error=encodable(f"raised {describe(error)}"), trace=encodable(trace))
