"""The Ray that a run uses, and its actors on it."""

import contextlib
import logging
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollout_service.actors.assembler import Assembler
from rollout_service.actors.plan import Plan
from rollout_service.actors.queue import Queue
from rollout_service.actors.worker import Worker
from rollout_service.config.schema import EngineConfig
from rollout_service.errors import EngineFailed, ServiceUnavailable, describe
from rollout_service.processes import lifeline, ray_environment

CONCURRENT_CALLS = 100_000  # at Ray's default of 1,000, control calls would queue behind trainers that wait


@contextlib.contextmanager
def connected_ray() -> Iterator[dict[str, str]]:
    """Joins the job's cluster, or starts a private one. Yields the variables that actors must set."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        try:
            if ray_environment.has_cluster():
                ray.init(logging_level=logging.WARNING)
            else:
                _start_private_ray(stack)
        except Exception as error:
            raise ServiceUnavailable(f"Ray did not start: {describe(error)}") from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has installed its own
        yield {} if ray_environment.has_cluster() else {"HOME": os.environ["HOME"]}


def _start_private_ray(stack: contextlib.ExitStack) -> None:
    short = None if len(tempfile.gettempdir()) < 20 else "/tmp"  # the path of a socket may have 107 bytes
    folder = stack.enter_context(tempfile.TemporaryDirectory("", "rollout-", short, ignore_cleanup_errors=True))
    stack.callback(ray.shutdown)
    with ray_environment.private_home(Path(folder)):
        ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=folder)
    # The rest of Ray dies with this process, but its agents would take a minute to notice.
    agents = [child.pid for child in psutil.Process().children(recursive=True) if _is_agent(child)]
    stack.callback(lifeline.kill, lifeline.clean_up_after_us(agents, folder))


def _is_agent(process: psutil.Process) -> bool:
    try:
        return any(word.endswith(("Agent", "/agent.py", "/agent/main.py")) for word in process.cmdline()[:3])
    except psutil.Error:
        return False


def gpus_for_each(config: EngineConfig) -> float:
    """Waits for a cluster that may still be growing, and then says what it lacks."""
    gpus = config.gpus_per_replica
    if config.urls:
        return 0
    if gpus is None:
        gpus = int(config.args.get("device") != "cpu" and bool(ray.cluster_resources().get("GPU")))
    deadline = time.monotonic() + (config.start_seconds if ray_environment.has_cluster() else 0)
    while gpus:
        nodes = [node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]]
        if sum(int(count / gpus + 1e-9) for count in nodes) >= config.replicas:
            break
        if time.monotonic() > deadline:
            raise EngineFailed(
                f"{config.replicas} engines with {gpus:g} GPUs each need {config.replicas * gpus:g} GPUs, but the "
                f"cluster has {sum(nodes):g} (at most {max(nodes):g} on one node). Lower engine.replicas or "
                "engine.gpus_per_replica."
            )
        time.sleep(1)
    return gpus


def _remote(actor: type, **options: object) -> Any:
    remote: Any = ray.remote
    return remote(num_cpus=0, max_concurrency=CONCURRENT_CALLS, enable_task_events=False, **options)(actor).remote


def start_workers(plan: Plan) -> list[Any]:
    worker = _remote(Worker, num_gpus=plan.gpus, max_restarts=-1)
    return [worker(plan, index) for index in range(plan.config.engine.count)]


def start_pipeline(plan: Plan, tables: Any, workers: list[Any]) -> tuple[Any, Any]:
    """The queue and the assembler stay beside the service, which outlives any worker's node."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    queue = _remote(Queue, scheduling_strategy=here)(plan)
    return queue, _remote(Assembler, scheduling_strategy=here)(plan, tables, queue, workers)
