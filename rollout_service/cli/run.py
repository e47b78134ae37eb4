"""`rollout-service run`."""

import signal
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

from rollout_service.cli.export import consume, refuse_to_overwrite
from rollout_service.cli.terminal import ProgressLine, show_error
from rollout_service.client.launch import report
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError, RolloutError, StorageError
from rollout_service.service import Service

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class _Stopped(BaseException):
    pass


def run(config: Config, batches: int | None, out: Path | None, rejected: bool, quiet: bool) -> int:
    exporting = bool(batches or out)
    if exporting:
        run_dir = config.run_dir or (out.absolute() / ".run" if out else None)
        unbounded = config.batch.model_copy(update={"max_staleness": None})
        config = config.model_copy(update={"batch": unbounded, "run_dir": run_dir})
    if out and config.run_dir:
        refuse_to_overwrite(out, config.run_dir)
    for number in _SIGNALS:
        signal.signal(number, _stop)
    code = 1 if exporting else 0  # being stopped is how serving ends, but it leaves an export unfinished
    try:
        with Service(config, exporting, batches, rejected) as service:
            try:
                _serve(service, _in_background(service.url, out, rejected) if exporting else None, quiet)
                code = 0
                if not exporting:
                    service.linger()
            except RolloutError as error:
                code = show_error(error)
                if not isinstance(error, ConfigError) and (service.started or not isinstance(error, StorageError)):
                    service.linger(error)
            finally:
                _ignore_signals()
    except (_Stopped, SystemExit):  # the second is SIGTERM while Ray starts, with a handler of its own
        print("Stopped." + (" Running again resumes." if config.run_dir else ""), file=sys.stderr)
    return code


def _serve(service: Service, consumer: "Future[None] | None", quiet: bool) -> None:
    report("address", service.url.encode())
    if not quiet:
        print(f"Serving on {service.url}", file=sys.stderr, flush=True)
    service.start()
    progress = ProgressLine()
    try:
        for snapshot in service.watch():
            if not quiet:
                progress.show(snapshot)
            if consumer and consumer.done():
                consumer.result()
    finally:
        if consumer and not isinstance(sys.exception(), _Stopped):
            consumer.exception()  # it first takes the batches that are full


def _in_background(url: str, out: Path | None, rejected: bool) -> "Future[None]":
    def work() -> None:
        try:
            consume(url, out, rejected)
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    done: Future[None] = Future()
    threading.Thread(target=work, daemon=True).start()
    return done


def _stop(*_: object) -> None:
    _ignore_signals()
    raise _Stopped


def _ignore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
