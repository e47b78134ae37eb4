"""An engine behind HTTP: starting its server or attaching to it, and watching that it lives."""

import asyncio
import contextlib
from abc import abstractmethod

from rollout_service import clock
from rollout_service.core.messages import EngineInfo, Weights
from rollout_service.engines.api import Api, Keys
from rollout_service.engines.engine import Engine, EngineSpec, within
from rollout_service.engines.errors import EngineFault, EngineUnusable, Refusal
from rollout_service.engines.progress import Progress
from rollout_service.engines.server_process import ServerCommand, ServerProcess
from rollout_service.errors import ConfigError
from rollout_service.model.files import has_changed
from rollout_service.weights.format.checkpoints import fingerprint

WATCH_SECONDS = 1
# However short or long the run's deadlines are, a server gets this long to say what it is, and to show that it lives.
MIN_INSPECT_SECONDS = 10
MIN_ANSWER_SECONDS = 2
MAX_ANSWER_SECONDS = 30
EXIT_SECONDS = 0.5  # for a server that has dropped its connections to be gone
_POLL_SECONDS = 0.2


class ServerEngine(Engine):
    """An engine whose model runs in an HTTP server, which it either starts or attaches to."""

    api: Api  # from `connect` on

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        self._attached = False
        self._has_been_up = False
        self._log_file = spec.logs / f"engine-{spec.index}.log"
        self._process: ServerProcess | None = None
        self._touched = False  # whether an update has begun since the server started
        self.started_on_other_weights = False  # whether the starting model's files had changed when it read them
        self._probing: asyncio.Task[None] | None = None

    @abstractmethod
    def command(self, model: str) -> ServerCommand:
        """Returns how to start the server with this model."""

    @abstractmethod
    def _api_for(self, url: str, keys: Keys) -> Api:
        """Returns the client for a server that was just started, or is attached."""

    @abstractmethod
    async def _inspect(self) -> EngineInfo:
        """Finds out what the server can do, and sets `loaded_weights`."""

    @abstractmethod
    async def _check_works(self) -> None:
        """Raises unless the server works."""

    async def _check_identity(self) -> None:
        """Raises if the server has come back as another. One that cannot tell is only checked for being up."""
        await self._check_works()

    async def starting_model(self) -> str:
        """Returns what the server is to load for the first version."""
        return self.config.model

    async def check_files(self, weights: Weights) -> None:
        """Refuses weights whose folder, or the starting model's, no longer holds them."""
        if weights.path and await asyncio.to_thread(fingerprint, weights.path) != weights.fingerprint:
            raise Refusal(f"{weights.path} has been changed or deleted, or is not visible on the engine's node")
        if not weights.path and await self._starting_model_has_changed():
            raise Refusal(f"the files of {self.config.model} have been changed since the run began")

    async def _starting_model_has_changed(self) -> bool:
        files = self.spec.model
        return bool(files and await asyncio.to_thread(has_changed, self.config.model, files.watched))

    def forget_weights(self) -> None:
        """Marks the weights as unknown. Call it before anything that changes them, in case that fails halfway."""
        self.loaded_weights = None
        self._touched = True

    async def connect(self) -> EngineInfo:
        is_new = not self.spec.url and not self._process
        if is_new:
            await self._start()
        elif self.spec.url and not self._attached:
            self.api = self._api_for(self.spec.url, self.spec.keys)
            self._attached = True
        # An attached server on the starting model may have been restarted, which its label would not show.
        if is_new or (self.spec.url and (not self.loaded_weights or self.loaded_weights.origin == "model")):
            self.started_on_other_weights = await self._starting_model_has_changed()
            if self.started_on_other_weights:
                self.forget_weights()
        self.api.keep_alive = True  # `stop` may have closed it
        self.progress = Progress(self.timeout)
        try:
            info = await within(max(self.timeout, MIN_INSPECT_SECONDS), "answering", self._inspect())
        except Refusal as refusal:
            if refusal.status in (401, 403):  # the keys are wrong, and will stay so
                raise EngineUnusable(str(refusal)) from None
            raise EngineFault(str(refusal)) from None
        self._has_been_up = True
        self.halt(bool(self.paused))
        return info

    async def watch(self) -> None:
        seconds = max(min(self.timeout, MAX_ANSWER_SECONDS), MIN_ANSWER_SECONDS)
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if self._process and self._process.exit_code is not None:
                raise EngineFault("the server exited")
            if self.clock.halted:
                continue
            try:
                async with self.clock.timeout(seconds):
                    await self._check_identity()
            except TimeoutError:
                raise EngineFault(f"{self.api.url} has stopped answering") from None

    async def probe(self) -> None:
        """Raises unless the server works. Callers that come at once share one probe."""
        if not self._probing or self._probing.done():
            self._probing = asyncio.create_task(self._probe())
        await asyncio.shield(self._probing)

    async def explain(self, fault: EngineFault) -> str:
        """Waits briefly for a dying server to exit, since its log says more than a dropped connection does."""
        looks = 5
        for _ in range(looks):
            if not self._process:
                break
            if self._process.exit_code is not None:
                return self._process.exit_report()
            await asyncio.sleep(EXIT_SECONDS / looks)
        return str(fault)

    def stop(self) -> None:
        if self._probing:
            self._probing.cancel()
        if self._attached or self._process:
            self.api.close()
        if self._process:
            self._process.kill()
            self._process = None
            self.loaded_weights = None
            self.paused = None
            self._touched = False

    async def _start(self) -> None:
        seconds = self.config.engine.start_seconds
        try:
            async with clock.timeout(seconds):
                command = self.command(await self.starting_model())
                self._process = ServerProcess(command, self.spec, self._log_file)
                self.api = self._api_for(self._process.url, self._process.keys)
                await self._until_ready(self._process)
        except ConfigError as error:
            raise EngineUnusable(str(error)) from None
        except TimeoutError:
            raise EngineUnusable(f"not ready within engine.start_seconds = {seconds:g}; see {self._log_file}") from None

    async def _until_ready(self, process: ServerProcess) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if process.exit_code is not None:
                cause = process.exit_report()
                # One that was killed, has been up before, or lost its port to another process may do better next time.
                if process.exit_code < 1 or self._has_been_up or "in use" in cause:
                    raise EngineFault(cause)
                raise EngineUnusable(cause)
            with contextlib.suppress(EngineFault, Refusal):
                return await self._check_works()

    async def _probe(self) -> None:
        """Checks that the server works. The check may wait in its queue, so tokens for any request count too."""
        began = self.clock.now()
        check = asyncio.create_task(self._check_works())
        try:
            async with self.clock.timeout(self.timeout):
                while self.progress.made_tokens_at <= began:
                    await asyncio.wait([check], timeout=_POLL_SECONDS)
                    if check.done():
                        return check.result()
        except TimeoutError:
            raise EngineFault(f"{self.api.url} did not answer a probe in {self.timeout:g} s") from None
        except Refusal as refusal:
            if refusal.status != 503:  # its queue is full, so it works
                raise EngineFault(str(refusal)) from None
        finally:
            check.cancel()
