"""Starts, watches and stops one run.

The main thread does what blocks, and takes signals. HTTP has a thread of its own, so `/health` answers from the
first moment to the last.
"""

import asyncio
import contextlib
import functools
import logging
import math
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Self, TypeVar

from aiohttp import web

from rollout_service.actors import cluster, gpus, ray_environment
from rollout_service.actors.pools import TeacherPool
from rollout_service.actors.roster import Roster
from rollout_service.actors.run_spec import RunSpec
from rollout_service.actors.supervisor import Supervisor
from rollout_service.client.address import link_to
from rollout_service.config.engines.kinds import kinds
from rollout_service.config.run_folder import new_run_folder
from rollout_service.config.schema import Config
from rollout_service.core.report.snapshot import Snapshot
from rollout_service.disk import replacing, temporary_folder
from rollout_service.engines.api import Keys
from rollout_service.errors import RolloutError, StorageError, storage_errors
from rollout_service.history.folder import HistoryFolder
from rollout_service.history.loggers import Loggers
from rollout_service.journal.identity import identity_of
from rollout_service.journal.lock import SERVICE_LOCK, lock
from rollout_service.model.files import copy_tokenizer
from rollout_service.preflight import preflight
from rollout_service.protocol import ADDRESS_FILE, token_from_environment
from rollout_service.server import routes
from rollout_service.server.credentials import Credentials
from rollout_service.server.gateway import Gateway
from rollout_service.server.overview import Overview, overview_of, store_overview, stored_overview
from rollout_service.server.status_page import StatusPage
from rollout_service.usercode import lifeline

T = TypeVar("T")
WATCH_SECONDS = 1
STORE_SECONDS = 5  # between two writes of the overview
_LAST_WORD_SECONDS = 3  # in which an open page learns how the run ended, and fetches its last samples
_LOCK_TIMEOUT_SECONDS = 2
_LINGER_POLL_SECONDS = 0.1
_HTTP_SHUTDOWN_SECONDS = 0.2
_SCRATCH = ".prompt-tables-"  # in the run folder, since the system's temporary one may be cleaned in a long run
_log = logging.getLogger(__name__)


class Service:
    """A run's process. Entering it locks the run folder and serves HTTP; then come `start`, `watch` and `linger`."""

    def __init__(
        self, config: Config, *, exporting: bool = False, batches: int | None = None, keep_rejected: bool = False
    ) -> None:
        self._config = config
        self._exporting = exporting
        self._keep_rejected = keep_rejected
        self.last_step = math.inf if batches is None else config.start_step + batches - 1
        self._gateway = Gateway(config)
        self.credentials = Credentials(token_from_environment())
        self._stored_at = -math.inf
        self._stopped_at = -math.inf
        self._loop = asyncio.new_event_loop()
        self._resources = contextlib.ExitStack()
        self.started = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.run_dir = self._run_folder(stack)
            self._config = self._config.model_copy(update={"run_dir": self.run_dir, "temporary": False})
            stack.enter_context(lock(self.run_dir / SERVICE_LOCK, _LOCK_TIMEOUT_SECONDS))
            for abandoned in self.run_dir.glob(f"{_SCRATCH}*"):  # by a machine that lost its power
                shutil.rmtree(abandoned, ignore_errors=True)
            self._scratch = _own_folder(stack, _SCRATCH, self.run_dir)
            self._history = HistoryFolder(self.run_dir) if self._config.history else None
            earlier = stored_overview(self._history).figures if self._history else None
            self._overview = functools.partial(overview_of, self._gateway, earlier)
            stack.enter_context(self._serving())
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._gateway.route_to(None)
        self._resources.close()

    def start(self) -> None:
        """Checks the settings, the inputs and the run folder, and starts Ray and the actors."""
        config = self._config
        if config.engine.gpus and not ray_environment.has_cluster():  # where `preflight` refuses them
            gpus.show_only(config.engine.gpus)  # first, since loading a reward may put a model on a GPU
        inputs = preflight(config, self._scratch)
        tokenizer_copy = self._scratch / "tokenizer"
        if inputs.model.folder:
            with storage_errors(self.run_dir):
                copy_tokenizer(Path(inputs.model.folder), tokenizer_copy)
        environment = self._resources.enter_context(cluster.connected_ray())
        self._publish_address()
        roster = Roster(self.run_dir, config.engine)
        reservations = gpus.allocate(config.engine, len(roster.in_use))
        gpus.warn_of_the_trainers(config.engine, reservations)
        prompts = inputs.tables[None]
        spec = RunSpec(
            config=config,
            run_dir=self.run_dir,
            run_id=secrets.token_hex(4),
            identity=identity_of(config, inputs.model, prompts.fingerprint, exporting=self._exporting),
            model=inputs.model,
            tokenizer_copy=tokenizer_copy,
            gpus=config.engine.gpus_wanted if reservations else 0,
            reservations=reservations,
            last_step=self.last_step,
            keep_rejected=self._keep_rejected,
            keep_failed=self._exporting,
            whole_groups=inputs.whole_groups,
            keys={kind: Keys.of(section) for kind, section in kinds().items()},
            teacher_models=inputs.teacher_models,
            experts=inputs.experts,
            environment=environment,
        )
        teachers = TeacherPool()
        self._resources.callback(teachers.stop)
        teachers.start_all(spec)
        self._supervisor = Supervisor(spec, inputs.tables, teachers=teachers, roster=roster)
        self._resources.callback(self._supervisor.stop)
        self._on_loop(self._gateway.check(self._supervisor))
        self._loggers = self._resources.enter_context(contextlib.closing(Loggers(config, self.run_dir)))
        self._resources.callback(self._complete_history)
        self._gateway.route_to(self._supervisor)
        self.started = True

    def watch(self) -> Iterator[Snapshot]:
        """Yields snapshots until the run has ended and the trainer has had all its batches. Raises if it fails."""
        while True:
            snapshot = self._on_loop(self._gateway.check(self._supervisor))
            self._loggers.catch_up()
            if time.monotonic() - self._stored_at > STORE_SECONDS:
                self._store_overview()
            if self._gateway.failure:
                raise self._gateway.failure
            if snapshot:
                yield snapshot
                if self._gateway.is_over(snapshot):
                    return
            time.sleep(WATCH_SECONDS)

    def linger(self, failure: RolloutError | None = None) -> bool:
        """Stays up so that Prometheus sees the end, and so does a trainer that is in the middle of a step.

        Returns True if the run goes on after all, as when rows are added to one that had used up its own.
        """
        began = time.monotonic()
        self._gateway.fail(failure)
        if self.started:
            self._store_overview()
        while time.monotonic() < max(began, self._gateway.trainer_expected_by) + self._config.http.linger_seconds:
            time.sleep(_LINGER_POLL_SECONDS)
            if not self._gateway.failure and self._gateway.latest and not self._gateway.is_over(self._gateway.latest):
                return True
        return False

    def _run_folder(self, stack: contextlib.ExitStack) -> Path:
        if self._config.run_dir:
            return self._config.run_dir
        if self._config.temporary:
            return _own_folder(stack, "rollout-", Path(tempfile.gettempdir()))
        return stack.enter_context(new_run_folder())

    def _store_overview(self) -> None:
        async def on_the_gateways_thread() -> Overview:
            return self._overview()

        self._stored_at = time.monotonic()
        if self._history:
            store_overview(self._on_loop(on_the_gateways_thread()), self._history)

    def _complete_history(self) -> None:
        self._on_loop(self._gateway.stop(self._supervisor))
        self._stopped_at = time.monotonic()
        self._store_overview()
        with contextlib.suppress(StorageError):  # which has ended the run, and been reported
            self._loggers.catch_up()

    def _publish_address(self) -> None:
        """Writes the service's address to the run folder and the log, since a job may land on any node."""
        address = routes.url_of(self._listener, cluster.own_address())
        if address != self.url:
            _log.warning("Other machines reach the service at %s", address)
        with storage_errors(self.run_dir), replacing(self.run_dir / ADDRESS_FILE) as draft:
            draft.write_text(f"{address}\n")

    def _on_loop(self, coroutine: Coroutine[object, None, T]) -> T:
        """Runs a coroutine on the HTTP thread, and returns its result. A signal that ends the wait cancels it."""
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        with routes.listen(self._config.http) as listener, self.credentials.published(listener):
            self._listener = listener
            self.url = routes.url_of(listener)
            self.link = link_to(self.url, self.credentials.made)
            threading.Thread(target=self._loop.run_forever, name="http", daemon=True).start()
            page = StatusPage(self._overview, self._history)
            application = routes.application(self._gateway, page, self.credentials)
            runner = web.AppRunner(application, access_log=None, shutdown_timeout=_HTTP_SHUTDOWN_SECONDS)
            self._on_loop(runner.setup())
            self._on_loop(web.SockSite(runner, listener, backlog=routes.LISTEN_BACKLOG).start())
            try:
                yield
            finally:
                if time.monotonic() - page.polled_at < _LAST_WORD_SECONDS:
                    time.sleep(max(self._stopped_at + _LAST_WORD_SECONDS - time.monotonic(), 0))
                self._on_loop(runner.cleanup())


def _own_folder(stack: contextlib.ExitStack, prefix: str, parent: Path) -> Path:
    """Returns a new folder that is removed when the stack is closed, or when this process is killed."""
    with storage_errors(parent):
        folder = stack.enter_context(temporary_folder(prefix, parent))
    stack.callback(lifeline.kill, lifeline.clean_up_after_us([], str(folder)))
    return folder
