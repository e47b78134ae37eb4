"""`rollout-service run`, which serves batches to a trainer, or takes them itself to show or export them."""

import os
import signal
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

from rollout_service.cli.export import consume, refuse_to_overwrite
from rollout_service.cli.terminal import ProgressLine, show_error
from rollout_service.client.launch import REPORT_VARIABLE, report
from rollout_service.config.run_folder import refuse_folders_of_ray
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError, RolloutError, StorageError
from rollout_service.service import Service

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class _Stopped(BaseException):
    """Raised in the main thread by SIGTERM or SIGINT. It is no `Exception`, so that nothing on its way catches it."""


def run(config: Config, *, batches: int | None, out: Path | None, rejected: bool, quiet: bool) -> int:
    """Serves a trainer, or with `batches` or `out` takes the batches itself. Returns the exit code."""
    refuse_folders_of_ray({"run_dir": config.run_dir, "tensorboard": config.tensorboard, "--out": out})
    exporting = bool(batches or out)
    if exporting:
        config = _for_export(config, out)
    if out and config.run_dir:
        refuse_to_overwrite(out, config.run_dir)
    for number in _SIGNALS:
        signal.signal(number, _stop)
    code = 1 if exporting else 0  # being stopped is how serving ends, but it leaves an export unfinished
    new_folder = None
    try:
        with Service(config, exporting=exporting, batches=batches, keep_rejected=rejected) as service:
            try:
                if not config.run_dir and not config.temporary:
                    new_folder = service.run_dir
                    print(f"The run is kept in {new_folder}", file=sys.stderr, flush=True)
                consumer = _start_consumer(service, out, rejected=rejected) if exporting else None
                _serve(service, consumer, quiet=quiet)
                code = 0
                while not exporting and service.linger():
                    _watch(service, None, quiet=quiet)
            except RolloutError as error:
                code = show_error(error)
                if _should_linger(service, error):
                    service.linger(error)
            finally:
                _ignore_signals()
    except (_Stopped, SystemExit):  # the second is SIGTERM while Ray starts, with a handler of its own
        if REPORT_VARIABLE not in os.environ:  # under `launch`, the trainer itself has stopped the service
            print(_farewell(config, new_folder), file=sys.stderr)
    return code


def _farewell(config: Config, new_folder: Path | None) -> str:
    if new_folder and new_folder.exists():
        return f"Stopped. To resume, add run_dir={new_folder}"
    return "Stopped. Running again resumes." if config.run_dir else "Stopped."


def _for_export(config: Config, out: Path | None) -> Config:
    """Adapts the config to a run with no trainer: staleness has no bound, and the export's folder keeps the run."""
    run_dir = config.run_dir
    if out and config.temporary:
        raise ConfigError("temporary: an export keeps its run, in the folder of --out or in run_dir. Remove one.")
    if out and not run_dir:
        run_dir = out.absolute() / ".run"
    unbounded = config.batch.model_copy(update={"max_staleness": None})
    return config.model_copy(update={"batch": unbounded, "run_dir": run_dir})


def _should_linger(service: Service, error: RolloutError) -> bool:
    """Whether to keep serving, so that clients learn the error. Bad settings or an unusable folder exit at once."""
    if isinstance(error, StorageError):
        return service.started
    return not isinstance(error, ConfigError)


def _serve(service: Service, consumer: Future[None] | None, *, quiet: bool) -> None:
    report("address", service.link.encode())
    if not quiet:
        service.credentials.announce(service.url, sys.stderr)
    service.start()
    _watch(service, consumer, quiet=quiet)


def _watch(service: Service, consumer: Future[None] | None, *, quiet: bool) -> None:
    progress = ProgressLine()
    try:
        for snapshot in service.watch():
            if not quiet:
                progress.show(snapshot)
            if consumer and consumer.done():
                consumer.result()  # raises what the consumer did
    finally:
        if consumer and not isinstance(sys.exception(), _Stopped):
            consumer.exception()  # waits, since it first takes the batches that are full


def _start_consumer(service: Service, out: Path | None, *, rejected: bool) -> Future[None]:
    """Takes the batches in a daemon thread. An executor's thread would keep a stopped service from exiting."""
    done: Future[None] = Future()

    def consume_all() -> None:
        try:
            consume(service.link, out, with_rejected=rejected, last_step=service.last_step)
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=consume_all, daemon=True).start()
    return done


def _stop(*_: object) -> None:
    _ignore_signals()
    raise _Stopped


def _ignore_signals() -> None:
    """Ignores SIGTERM and SIGINT from now on, so that a second signal does not cut the cleanup short."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
