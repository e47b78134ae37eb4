"""The settings of agents and environments, with their workspace, sandbox and verification."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rollout_service.config.functions import CodeName, FunctionConfig
from rollout_service.config.values import Count, Listed, Seconds, Section, ShortSection

Words = list[Annotated[str, Field(coerce_numbers_to_str=True)]]
HarnessName = Literal["claude_code", "codex", "opencode", "mini_swe_agent"]
_Path = Annotated[str, Field(min_length=1)]


def _known_sandbox(value: object) -> object:
    if value not in ("bubblewrap", "none") and not (isinstance(value, list) and value):
        raise ValueError("expected bubblewrap, none, or the words of a prefix as a list, such as [docker, run, ...]")
    return value


def _command_or_url(value: Words | str) -> Words | str:
    if not value or (isinstance(value, str) and not value.startswith(("http://", "https://"))):
        raise ValueError("expected the server's command as a list of words, or its http:// or https:// address")
    return value


Sandbox = Annotated[Literal["bubblewrap", "none"] | Words, BeforeValidator(_known_sandbox)]


class VerifyConfig(Section):
    """The command that scores an episode's workspace, and the hidden files that it needs."""

    command: Annotated[Words, Field(min_length=1)]
    files: _Path | None = None
    network: bool = False  # so that the ports of tests that run at once cannot collide
    timeout_seconds: Seconds | None = None


class McpConfig(Section):
    """An MCP server whose tools the model may call."""

    mcp: Annotated[Words | str, AfterValidator(_command_or_url)]


class PlayerConfig(ShortSection):
    """Users' code that plays episodes with the model: an environment or an agent."""

    main_key = "function"
    section: ClassVar[str]  # its key in the config
    function: CodeName | None = None
    args: dict[str, Any] = {}
    sets: Annotated[list[str], Listed] = []
    timeout_seconds: Seconds | None = None
    max_turns: Count
    max_tokens: Count | None = None
    env: Annotated[list[str], Listed] = []
    workspace: _Path | None = None
    verify: VerifyConfig | None = None
    sandbox: Sandbox = "bubblewrap"
    network: bool | None = None  # None: see `has_network`
    readable: Annotated[list[_Path], Listed] = []

    @property
    def code(self) -> FunctionConfig | None:
        return FunctionConfig(function=self.function, args=self.args) if self.function else None

    @property
    def gives_a_score(self) -> bool:
        """Whether its episodes may be scored without any `rewards`."""
        return bool(self.function or self.verify)

    @property
    def has_network(self) -> bool:
        """Whether commands reach the network. By default the model's own do not, since they could fetch the answer."""
        return self._runs_own_program if self.network is None else self.network

    @property
    def _runs_own_program(self) -> bool:
        """Whether a program of the user's runs in the sandbox, and may need the network."""
        raise NotImplementedError

    def applies_to(self, source: str) -> bool:
        return not self.sets or source in self.sets

    @model_validator(mode="after")
    def _sandbox_can_do_it(self) -> Self:
        if self.sandbox != "bubblewrap" and (self.readable or self.network is False):
            raise ValueError("network and readable are for sandbox: bubblewrap. A prefix has flags of its own for both")
        return self


class EnvironmentConfig(PlayerConfig):
    section = "environment"
    tools: Annotated[list[CodeName | McpConfig], Listed] = []
    max_turns: Count = 8
    processes: Count = 1

    @property
    def _runs_own_program(self) -> bool:
        return any(isinstance(tool, McpConfig) and isinstance(tool.mcp, list) for tool in self.tools)

    @model_validator(mode="after")
    def _has_code(self) -> Self:
        if not self.function and (self.args or not self.tools):
            raise ValueError("give function (a class with start and step), or only tools (Python functions)")
        return self


class AgentConfig(PlayerConfig):
    section = "agent"
    harness: HarnessName | None = None
    command: Words = []
    fields: Annotated[list[str], Listed] = []
    train_side_requests: bool | None = None  # None: unless there is a harness
    max_turns: Count = 100
    processes: Count | None = None
    host: str = "127.0.0.1"

    @property
    def _runs_own_program(self) -> bool:
        return bool(self.command and not self.harness) or self.host != "127.0.0.1"

    @model_validator(mode="after")
    def _one_program(self) -> Self:
        if bool(self.function) == bool(self.command or self.harness):
            raise ValueError("give either function (as file.py:name), command (a list of words) or harness")
        if not self.function and self.args:
            raise ValueError("args are for a function; put a command's in its list")
        if not self.function and self.processes:
            raise ValueError("processes is for an async function; a command has a process for each episode")
        if self.network is False and self.host != "127.0.0.1":
            raise ValueError("host is for a sandbox on another machine, so it cannot go with network: false")
        if self.fields and (self.function or self.harness):
            raise ValueError("fields are for a command of your own; a function declares what it takes")
        return self
