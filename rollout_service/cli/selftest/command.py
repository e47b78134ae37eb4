"""The `selftest` command: it prints the versions, and runs the checks in order."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import transformers

from rollout_service.cli.selftest.checks import COUNTED_BATCHES, Checks
from rollout_service.cli.selftest.machine import version_lines
from rollout_service.cli.selftest.report import Report
from rollout_service.cli.selftest.trial import trial_config
from rollout_service.config.schema import Config
from rollout_service.errors import printable, storage_errors
from rollout_service.usercode import lifeline

_PREFIX = "rollout-selftest-"


def selftest(source: str | None, overrides: Sequence[str]) -> int:
    """Prints the versions and a line for each check. Returns the exit code."""
    transformers.logging.disable_progress_bar()
    # Half the cores at most: OpenMP threads collapse when the engines want theirs.
    torch.set_num_threads(min(torch.get_num_threads(), max((os.cpu_count() or 1) // 2, 1)))
    with _scratch() as scratch:
        with storage_errors(scratch):
            config = trial_config(source, overrides, scratch)
        # First, so that they are there even if a driver ends this process.
        print(printable("\n".join(version_lines(config))), end="\n\n", flush=True)
        report = Report(scratch / "runs")
        with contextlib.closing(Checks(config, scratch)) as checks:
            _run_checks(config, checks, report)
        return report.finish()


def _run_checks(config: Config, checks: Checks, report: Report) -> None:
    in_order = {
        "start": checks.start,
        "generate": checks.generate,
        "log-probs": checks.logprobs,
        "frequencies": checks.frequencies,
        "routing": checks.routing,
        "folder update": checks.update_by_folder,
        "memory release": checks.release,
        "update while released": checks.update_while_released,
        "adapter": checks.load_adapter,  # before any tensors, on which it would be refused
        "tensor update": checks.update_by_tensors,  # last, since NCCL can take this process with it
    }
    if not config.engine.lora:
        del in_order["adapter"]
    if not config.routed_experts:
        del in_order["routing"]
    for name, check in in_order.items():
        batches = COUNTED_BATCHES if check == checks.frequencies else 1
        if not report.run(name, check, batches * checks.deadline_seconds):
            checks.after_failure()


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """Yields a temporary folder that is deleted even if this process is killed, since it may hold a checkpoint."""
    folder = tempfile.mkdtemp(prefix=_PREFIX)
    cleaner = lifeline.clean_up_after_us([], folder)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder)
        lifeline.kill(cleaner)
