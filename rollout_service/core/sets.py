"""The prompt sets as the core knows them: their rows' names and lengths, their mixing ratios and their token limits.

Ratios and limits come from the config, and from the changes that steered the live run. The later of a change and an
edit of the config wins: a change holds only while the config's value is what it was when the change was made.
"""

from collections.abc import Sequence
from typing import Protocol

from rollout_service.config.schema import Config
from rollout_service.core.changes import Steering
from rollout_service.errors import InvalidRequest, shorten
from rollout_service.protocol import Steer


class Rows(Protocol):
    """The rows of one or more sets, numbered through from 0. The core never sees a prompt's text or tokens.

    Rows that were added to the live run come after all others. The actor appends them after each `SteerRequested`.
    """

    @property
    def starts(self) -> Sequence[int]:
        """The number of each set's first row."""

    @property
    def may_show_images(self) -> bool:
        """Whether a sample of these rows may have images."""

    def __len__(self) -> int: ...

    def name(self, row: int) -> str:
        """Returns the row's prompt id, such as `train:2`."""

    def stored_bytes(self, row: int) -> int:
        """Returns the bytes that a group stores for its prompt: the row and its token ids."""

    def length(self, row: int) -> int | None:
        """Returns the prompt's length in tokens, or None if no engine may be given it."""


def set_named(name: str | None, config: Config) -> str:
    """Returns the name of the training set that a call means. None means the only one."""
    names = [entry.label for entry in config.prompts]
    if name is None and len(names) > 1:
        raise InvalidRequest(f"Name the set: this run has {', '.join(names)}.")
    if name is None or name in names:
        return name or names[0]
    if any(name == entry.label for entry in config.evaluations):
        raise InvalidRequest(f"{name!r} is an evaluation, which is not changed, so that its curve stays comparable.")
    raise InvalidRequest(f"There is no set {shorten(name, 80)!r}, only {', '.join(names)}.")


def configured_ratios(config: Config) -> dict[str, float]:
    """Returns each set's mixing ratio in the config, or nothing if the sets have none."""
    return {entry.label: entry.weight for entry in config.prompts if entry.weight is not None}


def current_ratios(config: Config, steering: Steering) -> dict[str, float]:
    """Returns the mixing ratios in force. They are relative, so editing one in the config restores all of its own."""
    configured = configured_ratios(config)
    return steering.mix.weights if steering.mix and steering.mix.configured == configured else configured


def configured_limits(config: Config) -> dict[str, int]:
    """Returns each set's `max_new_tokens` in the config."""
    return {entry.label: config.sampling_of(entry).max_new_tokens for entry in config.prompts}


def current_limits(config: Config, steering: Steering) -> dict[str, int]:
    """Returns each set's `max_new_tokens` in force: the steered one, unless the config's has been edited since."""
    limits = configured_limits(config)
    for name, limit in steering.limits.items():
        if limits.get(name) == limit.configured:
            limits[name] = limit.tokens
    return limits


def asked_limits(call: Steer, config: Config) -> dict[str, int]:
    """Returns the `max_new_tokens` that a call asks for, by set. A bare number applies to every set."""
    if isinstance(call.max_new_tokens, int):
        return dict.fromkeys((entry.label for entry in config.prompts), call.max_new_tokens)
    return {set_named(name, config): tokens for name, tokens in call.max_new_tokens.items()}
