"""Keeps a Ray that the service starts by itself on loopback. Ray reads these settings when it is imported."""

import contextlib
import os
import secrets
import site
from collections.abc import Iterator
from pathlib import Path

_DEFAULTS = {
    "RAY_worker_niceness": "0",  # engines inherit it, and would yield to every other process
    "RAY_max_direct_call_object_size": str(2**20),  # a bundle of samples goes with its call, not through the store
    "RAY_raylet_report_resources_period_milliseconds": "1000",  # there is no other node to tell
    # Records and statistics that nobody reads, since this Ray has no dashboard and no autoscaler.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "AUTOSCALER_UPDATE_INTERVAL_S": "600",
    "LOG_NAME_UPDATE_INTERVAL_S": "2",  # how often it looks for new log files
}


def has_cluster() -> bool:
    """Returns whether this process runs as a Ray job, or was pointed at a cluster."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ or os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def confine() -> None:
    """Sets the variables that keep a private Ray on loopback and quiet. Call it before Ray is imported."""
    if has_cluster():
        return
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # otherwise Ray finds its outside address and listens there
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def private_home(folder: Path) -> Iterator[None]:
    """Gives Ray a home folder with the file that keeps it from asking cloud metadata addresses. No flag does that."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    home = str(Path.home())
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(folder))
    try:
        yield
    finally:
        os.environ["HOME"] = home
