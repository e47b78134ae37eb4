"""A user's environment class, and what its methods take."""

import inspect
from typing import Any, cast

from rollout_service.config.functions import FunctionConfig
from rollout_service.errors import ConfigError
from rollout_service.usercode.loading import (
    check_call,
    declared_of,
    is_async,
    is_required,
    resolve,
    wanted_of,
)

_OFFERED_TO_START = ("prompt", "answer", "metadata", "seed")


class UserClass:
    """The class that the config names. Making one imports it, and raises `ConfigError` if it cannot be used."""

    def __init__(self, code: FunctionConfig, *, has_tools: bool) -> None:
        self._args = code.args
        self._class = cast(Any, resolve(code, built_in={}))  # any callable, until it has been checked
        check_call(self._class, code)
        if not all(_has_async_method(self._class, name) for name in ("start", "step")):
            raise ConfigError(f"{code.label} must be a class with the async methods start and step.")
        self.start_takes = wanted_of(self._class.start, _OFFERED_TO_START) + declared_of(
            self._class.start, ["workspace"]
        )
        self.step_takes = declared_of(self._class.step, ["tool_calls", "workspace"])
        self.takes_workspace = "workspace" in self.start_takes + self.step_takes
        self.needs_answer = is_required(self._class.start, "answer")
        try:
            inspect.signature(self._class.start).bind(None, **dict.fromkeys(self.start_takes))  # None stands for self
        except TypeError as error:
            raise ConfigError(f"start may take {', '.join(_OFFERED_TO_START)}, workspace: {error}.") from None
        try:
            inspect.signature(self._class.step).bind(None, "", **dict.fromkeys(self.step_takes))
        except TypeError as error:
            raise ConfigError(f"step takes the model's text, and may take tool_calls, workspace: {error}.") from None
        if self.makes_calls and has_tools:
            raise ConfigError("the service makes the calls of `tools`, so step cannot take tool_calls too.")

    @property
    def makes_calls(self) -> bool:
        """Whether `step` answers the model's tool calls itself."""
        return "tool_calls" in self.step_takes

    def new_instance(self) -> Any:
        return self._class(**self._args)


def _has_async_method(owner: object, name: str) -> bool:
    return hasattr(owner, name) and is_async(getattr(owner, name))
