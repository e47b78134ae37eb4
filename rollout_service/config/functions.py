"""The settings that name users' code: rewards, advantages and filters."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, model_validator

from rollout_service.config.values import Count, Listed, Number, Seconds, ShortSection, import_path

ADVANTAGE_RULES = ("normalized", "mean", "leave_one_out", "none")
CodeName = Annotated[str, AfterValidator(import_path)]


class FunctionConfig(ShortSection):
    """A built-in by its name, or a user's function as `file.py:name` or `module:name`."""

    main_key = "function"
    function: CodeName
    args: dict[str, Any] = {}
    timeout_seconds: Seconds | None = None

    @property
    def built_in(self) -> bool:
        return ":" not in self.function

    @property
    def label(self) -> str:
        return self.function.rpartition(":")[2]


class AdvantageConfig(FunctionConfig):
    """A built-in rule by its name, or the user's function of a group."""

    function: CodeName = "normalized"

    @property
    def rule(self) -> str:
        """The built-in rule to apply. The user's function gets samples that have the default rule's advantages."""
        return self.function if self.built_in else "normalized"

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if self.built_in and self.function not in ADVANTAGE_RULES:
            raise ValueError(f"expected {', '.join(ADVANTAGE_RULES)}, or your own function as file.py:name")
        if self.built_in and self.args:
            raise ValueError(f"{self.function} takes no args")
        return self


class RewardConfig(FunctionConfig):
    name: str | None = None
    weight: Number = 1.0
    processes: Count = 4
    sets: Annotated[list[str], Listed] = []
    prompt_as: Literal["messages", "rendered"] | None = None
    on_error: Literal["fail", "zero"] = "fail"

    @property
    def label(self) -> str:
        return self.name or super().label

    def applies_to(self, source: str) -> bool:
        return not self.sets or source in self.sets
