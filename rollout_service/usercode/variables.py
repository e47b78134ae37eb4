"""Keeps secrets out of the environment variables of users' code, since the policy can print those of a tool."""

import os
import re
from collections.abc import Collection, Mapping

from rollout_service.config.engines.kinds import key_variables
from rollout_service.errors import ConfigError

# The keys of the service, its engines and its Ray. The last two of Ray's variables repeat all those of a job.
OUR_SECRETS = frozenset(
    (
        "ROLLOUT_SERVICE_TOKEN",
        *key_variables(),
        "RAY_AUTH_TOKEN",
        "RAY_AUTH_TOKEN_PATH",
        "RAY_JOB_CONFIG_JSON_ENV_VAR",
        "RAY_JOB_HEADERS",
    )
)
_SECRET_NAME = re.compile(
    r"(KEYS?|TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|CREDS|COOKIES?|WEBHOOK|CONNECTION_STRING)\d*(_|$)"
    r"|(^|_)(AUTH|AUTHORIZATION|BEARER|JWT|PASS|PAT|DSN|SAS|HEADERS)(_|$)|_PWD?$",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"://[^/@\s]+@|-----BEGIN |(key|token|secret|password)="
    r"|^(sk-|gh[pousr]_|github_pat_|glpat-|hf_|xox.-|AKIA|eyJ)\S{12}"
)
_SHORTEST_SECRET = 12  # a shorter value may stand in other variables by chance


def without_our_secrets() -> dict[str, str]:
    """Returns this process's variables without the service's own keys, for rewards, filters and advantages."""
    return _without(os.environ, OUR_SECRETS)


def without_secrets(allowed: Collection[str]) -> dict[str, str]:
    """Returns this process's variables without any that looks secret and is not `allowed`, for agents and tools."""
    variables = without_our_secrets()
    secret = {name for name, value in variables.items() if looks_secret(name, value)}
    granted = {name: variables[name] for name in allowed if name in variables}
    return _without(variables, secret - granted.keys()) | granted


def looks_secret(name: str, value: str) -> bool:
    """Whether a variable or a setting seems to hold a secret."""
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))


def check_allowed(names: Collection[str]) -> None:
    """Raises `ConfigError` unless each of the variables that `env` names can be given."""
    for name in names:
        if name in OUR_SECRETS:
            raise ConfigError(f"env: {name} would let the policy read answers or steer the run, so it is never given.")
        if name not in os.environ:
            raise ConfigError(f"env: it names variables of the service's environment, and {name[:80]!r} is not set.")


def _without(variables: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """Leaves out the named variables, and any other that holds one of their values."""
    values = [variables[name] for name in names if len(variables.get(name, "")) >= _SHORTEST_SECRET]
    secrets = [value for value in values if not os.path.exists(value)]  # the path of a key's file is not the key
    return {
        name: value for name, value in variables.items() if name not in names and not any(s in value for s in secrets)
    }
