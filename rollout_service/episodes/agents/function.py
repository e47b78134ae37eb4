"""Calls an agent that is a user's function, and reads its result."""

import os
import urllib.parse

import msgspec
from msgspec import Struct

from rollout_service import wire
from rollout_service.config.functions import FunctionConfig
from rollout_service.core.messages import ErrorCause
from rollout_service.errors import ConfigError, encodable
from rollout_service.rewards.forms.form import Scores, scores_in
from rollout_service.sandbox.workspace import Workspace, WorkspaceSpec
from rollout_service.usercode.job import JobError, PlayerTraits, outcome_of
from rollout_service.usercode.loading import check_call, declared_of, is_async, is_required, resolve, wanted_of

MAX_ANSWER_CHARACTERS = 2**24
_OFFERED = ("base_url", "api_key", "prompt", "answer", "metadata", "seed")


class Access(Struct, kw_only=True):
    """What an agent needs for one episode beside its row: its chat routes, key, seed and workspace."""

    url: str  # of the routes, without /v1
    key: str
    seed: int
    context: int = 0  # the most tokens that the engine takes
    workspace: WorkspaceSpec | None = None

    @property
    def port(self) -> int | None:
        return urllib.parse.urlsplit(self.url).port

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that point the SDKs at the episode's routes."""
        host = urllib.parse.urlsplit(self.url).hostname
        not_proxied = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), host]))
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": self.key,
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": self.key,
            "NO_PROXY": not_proxied,
            "no_proxy": not_proxied,
        }


class AgentResult(Struct):
    """How an agent's run ended: with scores, an answer, or an error."""

    scores: Scores | None = None
    answer: str | None = None
    code: int = 0  # a command's, as `subprocess` gives it
    error: str | None = None  # in words that follow "the agent"
    cause: ErrorCause | None = None  # of that error. None if it is the infrastructure's, so that the group must fail
    trace: str = ""  # the error's traceback, or the end of the output
    killed: bool = False  # by what need not be its own fault, such as a node that is out of memory


class AgentFunction:
    """The user's agent function. The constructor imports it, and raises `ConfigError` if it cannot be called."""

    def __init__(self, code: FunctionConfig, *, shares_a_process: bool) -> None:
        self._args = code.args
        try:
            self._function = resolve(code, built_in={})
        except ConfigError as error:
            raise ConfigError(f"agent: {error}") from None
        self._wanted = wanted_of(self._function, _OFFERED, code)
        self._wanted += declared_of(self._function, ["workspace"], code)  # never for **kwargs: it needs a sandbox
        try:
            check_call(self._function, code, **dict.fromkeys(self._wanted))
        except ConfigError as error:
            raise ConfigError(
                f"agent: {error} An agent is given {', '.join(_OFFERED)}, workspace, and its `args`."
            ) from None
        if shares_a_process and not (is_async(self._function) and {"base_url", "api_key"} <= set(self._wanted)):
            raise ConfigError("agent.processes is for an async function that takes base_url and api_key.")
        needs_answer = "answer" in self._wanted and is_required(self._function, "answer")
        self.traits = PlayerTraits(needs_answer=needs_answer, takes_workspace="workspace" in self._wanted)

    def __call__(self, access: Access, row: bytes) -> object:
        offered = msgspec.structs.asdict(wire.decode_row(row))
        offered |= {"base_url": f"{access.url}/v1", "api_key": access.key, "seed": access.seed}
        if access.workspace:
            offered["workspace"] = Workspace(access.workspace, access.variables(), access.port)
        return self._function(**{name: offered[name] for name in self._wanted}, **self._args)


def result_of(returned: object) -> AgentResult:
    """Reads what an agent returned as an answer or as scores. Raises `JobError` if it is neither."""
    if isinstance(returned, str) and len(returned) > MAX_ANSWER_CHARACTERS:
        raise JobError(f"returned text of {len(returned):,} characters, where the limit is {MAX_ANSWER_CHARACTERS:,}")
    if returned is None or isinstance(returned, str):
        return AgentResult(answer=returned and encodable(returned))
    return AgentResult(scores=scores_in(returned))


def failure_of(error: BaseException) -> AgentResult:
    """Returns the result of an agent that raised this error."""
    outcome = outcome_of(error)
    return AgentResult(error=outcome.error, cause=outcome.misstep, trace=outcome.trace)
