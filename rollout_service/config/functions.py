"""The settings that name users' code: rewards, advantages, filters, environments and agents."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rollout_service.config.values import Count, Listed, Number, Seconds, Section, import_path

_AdvantageRule = Literal["normalized", "mean", "leave_one_out", "none"]
_CodeName = Annotated[str, AfterValidator(import_path)]


class FunctionConfig(Section):
    """A built-in by its name, or a user's function as `file.py:name` or `module:name`."""

    function: _CodeName
    args: dict[str, Any] = {}
    timeout_seconds: Seconds | None = None

    @property
    def built_in(self) -> bool:
        return ":" not in self.function

    @property
    def label(self) -> str:
        return self.function.rpartition(":")[2]

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: object) -> object:
        return {"function": value} if isinstance(value, str) else value


class AdvantageConfig(FunctionConfig):
    """A built-in rule by its name, or the user's function of a group."""

    function: _CodeName = "normalized"

    @property
    def rule(self) -> str:
        """The user's function is given samples with the default's advantages."""
        return self.function if self.built_in else "normalized"

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        rules = get_args(_AdvantageRule)
        if self.built_in and self.function not in rules:
            raise ValueError(f"expected {', '.join(rules)}, or your own function as file.py:name")
        if self.built_in and self.args:
            raise ValueError(f"{self.function} takes no args")
        return self


# The first release took only the rules' names, and the schema must still list them.
Advantage = Annotated[
    AdvantageConfig, BeforeValidator(lambda value: value, json_schema_input_type=_AdvantageRule | AdvantageConfig)
]


class RewardConfig(FunctionConfig):
    name: str | None = None
    weight: Number = 1.0
    processes: Count = 4
    sets: Annotated[list[str], Listed] = []
    prompt_as: Literal["messages", "rendered"] | None = None

    @property
    def label(self) -> str:
        return self.name or super().label

    def applies_to(self, source: str) -> bool:
        return not self.sets or source in self.sets


class PlayerConfig(Section):
    """Users' code that plays episodes with the model: an environment or an agent."""

    function: _CodeName | None = None
    args: dict[str, Any] = {}
    sets: Annotated[list[str], Listed] = []
    timeout_seconds: Seconds | None = None
    max_turns: Count
    max_tokens: Count | None = None

    @property
    def code(self) -> FunctionConfig | None:
        return FunctionConfig(function=self.function, args=self.args) if self.function else None

    def applies_to(self, source: str) -> bool:
        return not self.sets or source in self.sets

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: object) -> object:
        return {"function": value} if isinstance(value, str) else value


class EnvironmentConfig(PlayerConfig):
    tools: Annotated[list[_CodeName], Listed] = []
    max_turns: Count = 8
    processes: Count = 1

    @model_validator(mode="after")
    def _has_code(self) -> Self:
        if not self.function and (self.args or not self.tools):
            raise ValueError("give function (a class with start and step), or only tools (Python functions)")
        return self


class AgentConfig(PlayerConfig):
    command: list[Annotated[str, Field(coerce_numbers_to_str=True)]] = []
    max_turns: Count = 100
    processes: Count | None = None
    host: str = "127.0.0.1"

    @model_validator(mode="after")
    def _one_program(self) -> Self:
        if bool(self.function) == bool(self.command):
            raise ValueError("give either function (as file.py:name) or command (a list of words)")
        if self.command and self.args:
            raise ValueError("args are for a function; put a command's in its list")
        if self.command and self.processes:
            raise ValueError("processes is for an async function; a command has a process for each episode")
        return self
