"""The `selftest` command and its checks. Each returns what it found, or raises `CheckFailed` or `CheckSkipped`.

Between two checks the engines have the reference model's weights. Each update takes both to other ones.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import transformers

from rollout_service.actors.ray_environment import has_cluster
from rollout_service.cli.selftest.comparison import Comparison, check_frequencies, check_routing
from rollout_service.cli.selftest.machine import EngineGpus, check_freed, version_lines
from rollout_service.cli.selftest.reference import RandomAdapter, Reference
from rollout_service.cli.selftest.report import MESSAGE_CHARACTERS, CheckFailed, CheckSkipped, Report, with_advice
from rollout_service.cli.selftest.trial import TrialRun, end_of_log, trial_config
from rollout_service.config.schema import Config
from rollout_service.errors import RolloutError, describe, printable, storage_errors
from rollout_service.records import Sample
from rollout_service.usercode import lifeline

MAX_ADAPTER_DOUBLINGS = 12
COUNTED_BATCHES = 8  # about 1,500 tokens, for their frequencies
_IF_NO_START = "see the end of the engine's log, and check engine.python, engine.args and that the GPUs are free."
_IF_ON_A_CLUSTER = " On a Ray cluster, TMPDIR must be a folder that every node has."
_IF_NO_TOKENS = "see the engine's log. If it is only slow, raise budget.stall_seconds."
_IF_NO_FOLDER = "remove what changes the weights as they load from engine.args, such as quantization, or send tensors."
_IF_NO_RELEASE = "give the trainer GPUs of its own."
_IF_NO_UPDATE_IN_RELEASE = "if the folder update passed, call resume() before update_weights()."
_IF_NO_ADAPTER = "check engine.lora against the model's layers, or merge the adapter and send full weights."
_IF_NO_GLOO = "send weights as a folder. If the engines cannot connect, check GLOO_SOCKET_IFNAME."
_IF_NO_NCCL = "send weights as a folder, or as CPU tensors. To see what NCCL does, run again with NCCL_DEBUG=INFO."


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
            checks.run_all(report)
        return report.finish()


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """Yields a temporary folder that is deleted even if this process is killed, since it may hold a checkpoint."""
    folder = tempfile.mkdtemp(prefix="rollout-selftest-")
    cleaner = lifeline.clean_up_after_us([], folder)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder)
        lifeline.kill(cleaner)


class Checks:
    """The checks, and the service and reference model that they share."""

    def __init__(self, config: Config, scratch: Path) -> None:
        self._config = config
        self._scratch = scratch
        self._gpus = EngineGpus(config.engine.gpus)
        self._run: TrialRun | None = None
        self._starts = 0
        self._samples: list[Sample] = []  # the latest of the present run
        self._generates = False
        self._in_doubt = False  # whether the engines' weights may differ from the reference model's
        self._comparison: Comparison | None = None  # once the starting weights have matched
        self._why_no_comparison = "the log-probs are wrong before any update."

    def run_all(self, report: Report) -> None:
        in_order = {
            "start": self.start,
            "generate": self.generate,
            "log-probs": self.logprobs,
            "frequencies": self.frequencies,
            "routing": self.routing,
            "folder update": self.update_by_folder,
            "memory release": self.release,
            "update while released": self.update_while_released,
            "adapter": self.load_adapter,  # before any tensors, on which it would be refused
            "tensor update": self.update_by_tensors,  # last, since NCCL can take this process with it
        }
        if not self._config.engine.lora:
            del in_order["adapter"]
        if not self._config.routed_experts:
            del in_order["routing"]
        for name, check in in_order.items():
            batches = COUNTED_BATCHES if check == self.frequencies else 1
            if not report.run(name, check, batches * self._deadline_seconds):
                self._after_failure()

    @property
    def _deadline_seconds(self) -> float:
        """The time that the next check may take. It is longer than the service's timeouts, whose errors say more."""
        starting = 0 if self._samples else self._config.engine.start_seconds
        return starting + 2 * self._config.update_seconds

    def _after_failure(self) -> None:
        """Stops the service if a failure left the engines' weights unknown, so that the next check starts anew."""
        if not self._in_doubt:
            return
        self.close()
        self._samples = []
        if self._comparison and self._comparison.reference.changed:
            self._comparison.reference.switch()

    def close(self) -> None:
        if self._run:
            self._run.client.close()
            self._run = None

    def start(self) -> str:
        self._start()
        return "an engine is ready"

    def generate(self) -> str:
        if not self._run:
            raise CheckSkipped("no engine started.")
        with self._driving(_IF_NO_TOKENS):
            self._samples = self._run.fresh_samples()
        self._generates = True
        self._in_doubt = False
        return f"{sum(len(sample.response_ids) for sample in self._samples)} tokens in {len(self._samples)} samples"

    def logprobs(self) -> str:
        self._generating_run()
        try:
            comparison = Comparison(self._config, Reference(self._config, self._scratch))
        except CheckSkipped:
            self._why_no_comparison = "transformers does not have the model."
            raise
        found = comparison.at_the_start(self._samples)
        self._comparison = comparison
        return found

    def frequencies(self) -> str:
        model = self._compared().reference.model
        sampling = self._config.sampling
        if not sampling.temperature:
            raise CheckSkipped("at temperature 0 nothing is left to chance.")
        run = self._generating_run()
        with self._driving(_IF_NO_TOKENS):
            samples = [sample for _ in range(COUNTED_BATCHES) for sample in run.fresh_samples()]
        self._in_doubt = False
        return check_frequencies(model, samples, sampling)

    def routing(self) -> str:
        comparison = self._compared()
        self._generating_run()
        advice = self._config.engine.advice.get("routing")
        return check_routing(comparison.reference.model, self._samples, in_float32=comparison.in_float32, advice=advice)

    def update_by_folder(self) -> str:
        reference = self._compared().reference
        reference.check_disk()
        return self._switch_weights(lambda run: run.update(reference.folder()), _IF_NO_FOLDER)

    def release(self) -> str:
        run = self._releasing_run()
        way_out = with_advice(_IF_NO_RELEASE, self._config.engine.advice.get("release"))
        with self._driving(way_out):
            running = self._gpus.taken()
            run.client.pause(release_memory=True)
            released = self._gpus.taken()
            run.client.resume()
            self._samples = run.fresh_samples()
        if self._comparison:
            found = self._comparison.after_release(self._samples, way_out)
        else:
            found = "it generates again, with log-probs that were not compared"
        self._in_doubt = False
        if not running:
            return f"no GPU memory to measure; {found}"
        return f"{check_freed(running, released)}; {found}"

    def update_while_released(self) -> str:
        reference = self._compared().reference
        reference.check_disk()
        self._releasing_run()

        def send(run: TrialRun) -> None:
            run.client.pause(release_memory=True)
            run.update(reference.folder())
            run.client.resume()

        return self._switch_weights(send, _IF_NO_UPDATE_IN_RELEASE)

    def load_adapter(self) -> str:
        comparison = self._compared()
        self._generating_run()
        assert self._config.engine.lora
        with contextlib.closing(RandomAdapter(comparison.reference.model, self._config.engine.lora)) as adapter:
            for _ in range(MAX_ADAPTER_DOUBLINGS):
                if comparison.tells_apart(comparison.gap(self._samples)):
                    break
                adapter.scale(2)
            folder = adapter.save(self._scratch / "adapter")
            return self._update(lambda run: run.update(folder), adapter.close, _IF_NO_ADAPTER)

    def update_by_tensors(self) -> str:
        reference = self._compared().reference
        self._generating_run()
        on_gpus = self._gpus.taken()
        spare = self._gpus.spare() if on_gpus else None
        if spare is None:
            found = self._switch_weights(lambda run: run.update(_tensors(reference.model, "cpu")), _IF_NO_GLOO)
            why = "this process has no GPU apart from the engines'" if on_gpus else "the engines have no GPU here"
            return f"by gloo, and NCCL is untried, since {why}; {found}"
        torch.cuda.set_device(spare)  # or CUDA would open the first GPU too, which an engine may have
        found = self._switch_weights(lambda run: run.update(_tensors(reference.model, f"cuda:{spare}")), _IF_NO_NCCL)
        return f"by NCCL from cuda:{spare}; {found}"

    def _start(self) -> TrialRun:
        self._starts += 1
        with self._driving(_IF_NO_START + _IF_ON_A_CLUSTER if has_cluster() else _IF_NO_START):
            self._run = TrialRun(self._config, self._run_folder)
        return self._run

    def _generating_run(self) -> TrialRun:
        if not self._generates:
            raise CheckSkipped("no engine generates.")
        if self._run:
            return self._run
        run = self._start()
        with self._driving(_IF_NO_TOKENS):
            self._samples = run.fresh_samples()
        return run

    def _releasing_run(self) -> TrialRun:
        run = self._generating_run()
        engine = self._config.engine
        if engine.release_flag and not engine.flags.get(engine.release_flag) and self._gpus.taken():
            raise CheckSkipped(f"this engine releases GPU memory only with engine.args.{engine.release_flag}=true.")
        return run

    def _compared(self) -> Comparison:
        if not self._generates:
            raise CheckSkipped("no engine generates.")
        if not self._comparison:
            raise CheckSkipped(self._why_no_comparison)
        return self._comparison

    def _switch_weights(self, send: Callable[[TrialRun], None], way_out: str) -> str:
        reference = self._compared().reference
        self._generating_run()
        self._in_doubt = True
        reference.switch()
        return self._update(send, reference.switch, way_out)

    def _update(self, send: Callable[[TrialRun], None], undo: Callable[[], None], way_out: str) -> str:
        """Has the engines follow the reference model, which has just been changed. `undo` would change it back."""
        comparison = self._compared()
        run = self._generating_run()
        if_ignored = comparison.gap(self._samples)
        if not comparison.tells_apart(if_ignored):
            undo()
            self._in_doubt = False
            raise CheckSkipped(f"new weights move these log-probs by only {if_ignored:.2g}, which proves nothing.")
        with self._driving(way_out):
            send(run)
            self._samples = run.fresh_samples()
        found = comparison.after_update(self._samples, undo, way_out)
        self._in_doubt = False
        return f"{found}, old weights {if_ignored:.2g}"

    @property
    def _run_folder(self) -> Path:
        return self._scratch / "runs" / f"start-{self._starts}"

    @contextlib.contextmanager
    def _driving(self, way_out: str) -> Iterator[None]:
        """Turns the service's errors into `CheckFailed`, with the end of the log and the way out."""
        self._in_doubt = True
        try:
            yield
        except RolloutError as error:
            cause = describe(error, MESSAGE_CHARACTERS)
            log = end_of_log(self._run_folder)
            if log and log.splitlines()[-1] not in cause:
                cause += f"\n{log}"
            raise CheckFailed(cause, way_out) from None


def _tensors(model: torch.nn.Module, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the parameters on `device` one at a time, so that the model need not fit on the GPU."""
    for name, parameter in model.named_parameters():
        yield name, parameter.data.to(device)
