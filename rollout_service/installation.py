"""Tells the whole package from the client's distribution, which has only what a trainer imports."""

import importlib.util
import os
import subprocess

from rollout_service.errors import ConfigError

_OF_THE_WHOLE = "rollout_service.service"
_INSTALL = "To get it, run `pip install .` in a clone, in an environment of its own if the trainer pins other versions."


def why_unavailable(subject: str) -> str | None:
    """Returns the message that `subject` needs the whole package, or None if this environment has it."""
    if importlib.util.find_spec(_OF_THE_WHOLE):
        return None
    return f"{subject} needs the whole package, and this environment has only rollout-service-client. {_INSTALL}"


def check_interpreter(python: str | os.PathLike[str]) -> None:
    """Raises `ConfigError` unless another environment's interpreter has the whole package."""
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({_OF_THE_WHOLE!r}))"
    try:
        code = subprocess.run([python, "-P", "-c", probe], stdin=subprocess.DEVNULL, capture_output=True).returncode
    except OSError as error:
        raise ConfigError(f"python: cannot run {python}: {error.strerror}.") from None
    if code:
        raise ConfigError(f"python: {python} lacks the whole package rollout-service. {_INSTALL}")
