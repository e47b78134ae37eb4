"""The training sets' weights and limits, from the config and from the changes that were made to the live run.

Of a change and an edit of the config, the later one wins: a change holds only while the config's value is what it was
when the change was made.
"""

from rollout_service.config.schema import Config
from rollout_service.core.changes import Steering
from rollout_service.errors import InvalidRequest, shorten
from rollout_service.protocol import Steer


def set_named(name: str | None, config: Config) -> str:
    """The training set that a call means. It need not name the only one."""
    names = [entry.label for entry in config.prompts]
    if name is None and len(names) > 1:
        raise InvalidRequest(f"Name the set: this run has {', '.join(names)}.")
    if name is None or name in names:
        return name or names[0]
    if any(name == entry.label for entry in config.evaluations):
        raise InvalidRequest(f"{name!r} is an evaluation, which is not changed, so that its curve stays comparable.")
    raise InvalidRequest(f"There is no set {shorten(name, 80)!r}, only {', '.join(names)}.")


def configured_weights(config: Config) -> dict[str, float]:
    """Empty if the sets have none."""
    return {entry.label: entry.weight for entry in config.prompts if entry.weight is not None}


def current_weights(config: Config, steering: Steering) -> dict[str, float]:
    """They are ratios, so an edit of one brings back all of the config's."""
    configured = configured_weights(config)
    return steering.mix.weights if steering.mix and steering.mix.configured == configured else configured


def configured_limits(config: Config) -> dict[str, int]:
    """Each set's `max_new_tokens`."""
    return {entry.label: config.sampling_of(entry).max_new_tokens for entry in config.prompts}


def current_limits(config: Config, steering: Steering) -> dict[str, int]:
    """An edit brings back the config's for the sets that it concerns."""
    limits = configured_limits(config)
    for name, limit in steering.limits.items():
        if limits.get(name) == limit.configured:
            limits[name] = limit.tokens
    return limits


def asked_limits(call: Steer, config: Config) -> dict[str, int]:
    """A bare number is for all sets."""
    if isinstance(call.max_new_tokens, int):
        return dict.fromkeys((entry.label for entry in config.prompts), call.max_new_tokens)
    return {set_named(name, config): tokens for name, tokens in call.max_new_tokens.items()}
