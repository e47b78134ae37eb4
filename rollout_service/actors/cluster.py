"""Connects a run to Ray: joins the job's cluster, or starts and stops a private one."""

import contextlib
import faulthandler
import logging
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollout_service.actors import ray_environment
from rollout_service.actors.calls import Actor
from rollout_service.disk import temporary_folder
from rollout_service.errors import ServiceUnavailable, describe
from rollout_service.usercode import lifeline

CONCURRENT_CALLS = 100_000  # at Ray's default of 1,000, control calls would queue behind trainers that wait
START_TRIES = 3
DISCONNECT_SECONDS = 60
_node_lost = threading.Event()
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def connected_ray() -> Iterator[dict[str, str]]:
    """Joins the job's cluster, or starts a private one. Yields the variables that actors must set."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        try:
            if ray_environment.has_cluster():
                ray.init(logging_level=logging.WARNING)
            else:
                stack.enter_context(_private_ray_in_a_few_tries())
        except Exception as error:
            raise ServiceUnavailable(f"Ray did not start: {describe(error)}") from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has installed its own
        stack.callback(_disconnect)
        # Other nodes have environments of their own, and a private Ray has another home.
        names = ["NCCL_CUMEM_ENABLE"] if ray_environment.has_cluster() else ["HOME"]
        yield {name: os.environ[name] for name in names if name in os.environ}


def _disconnect() -> None:
    """Shuts Ray down, or exits if a frozen part of it would block that. Our children die with this process."""
    faulthandler.dump_traceback_later(DISCONNECT_SECONDS, exit=True)
    if _node_lost.is_set():  # Ray is not asked now, since a SIGTERM to the whole job may have ended it
        os._exit(1)
    ray.shutdown()
    faulthandler.cancel_dump_traceback_later()


def _private_ray_in_a_few_tries() -> contextlib.ExitStack:
    """Starts a private Ray with retries, since its parts may miss their short timeouts on a busy machine."""
    for _ in range(START_TRIES - 1):
        try:
            return _private_ray()
        except Exception as error:
            _log.warning("Ray did not start, and is tried again: %s", describe(error))
    return _private_ray()


def _private_ray() -> contextlib.ExitStack:
    """Starts a private Ray on this machine, and returns the stack whose closing stops it."""
    short = None if len(tempfile.gettempdir()) < 20 else "/tmp"  # the path of a socket may have 107 bytes
    with contextlib.ExitStack() as stack:
        folder = str(stack.enter_context(temporary_folder("rollout-", short)))
        stack.callback(ray.shutdown)
        ours = psutil.Process().children(recursive=True)
        try:
            with ray_environment.private_home(Path(folder)):
                ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=folder)
        except Exception:
            for process in set(psutil.Process().children(recursive=True)).difference(ours):  # Ray leaves them running
                with contextlib.suppress(psutil.Error):
                    process.kill()
            raise
        # The rest of Ray dies with this process, but its agents would take a minute to notice.
        agents = [child.pid for child in psutil.Process().children(recursive=True) if _is_agent(child)]
        stack.callback(lifeline.kill, lifeline.clean_up_after_us(agents, folder))
        return stack.pop_all()


def _is_agent(process: psutil.Process) -> bool:
    try:
        return any(word.endswith(("Agent", "/agent.py", "/agent/main.py")) for word in process.cmdline()[:3])
    except psutil.Error:
        return False


def remote(actor: type, **options: object) -> Callable[..., Actor]:
    """Returns a function that starts an actor of this class. It reserves no CPU, so that a run fits on any node."""
    decorator: Any = ray.remote
    as_actor = decorator(num_cpus=0, max_concurrency=CONCURRENT_CALLS, enable_task_events=False, **options)
    start: Callable[..., Actor] = as_actor(actor).remote
    return start


def beside_the_service() -> NodeAffinitySchedulingStrategy:
    """Returns the strategy that places an actor on the service's node, which the run cannot outlive anyway."""
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


def own_node_is_dead() -> bool:
    """Returns whether Ray has given up the service's node. Nothing can be started there again."""
    own_id = ray.get_runtime_context().get_node_id()
    if not any(node["Alive"] and node["NodeID"] == own_id for node in ray.nodes()):
        _node_lost.set()
    return _node_lost.is_set()


def own_address() -> str:
    """Returns this node's IP address, as the cluster knows it."""
    return str(ray.util.get_node_ip_address())
