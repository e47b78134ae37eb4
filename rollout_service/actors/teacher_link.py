"""The assembler's side of one teacher actor. Each session ends in one `TeacherDown`, and is not heard from after it."""

import uuid
from collections.abc import Callable

from rollout_service import clock
from rollout_service.actors.calls import Actor, ActorLost, Tasks, kill, result_of, result_while_alive
from rollout_service.actors.worker_link import ACTOR_START_SECONDS
from rollout_service.config.schema import Config
from rollout_service.core import events
from rollout_service.engines.errors import EngineFault, EngineUnusable
from rollout_service.errors import describe


class TeacherLink:
    def __init__(
        self, *, number: int, actor: Actor, queue: Actor, config: Config, handle: Callable[[events.Event], None]
    ) -> None:
        self._number = number
        self._actor = actor
        self._queue = queue
        self._config = config
        self._handle = handle
        self._session = ""  # empty while the server is down
        self._tasks = Tasks(self._lost)

    def connect(self) -> None:
        """Begins a session."""
        self._session = uuid.uuid4().hex
        self._tasks.start(self._serve())

    def score(self, group_id: int, assembly: bytes) -> None:
        """`assembly` is what the queue takes."""
        if self._session:  # or the server has gone down since the core asked
            self._tasks.start(self._score(group_id, assembly))

    async def _serve(self) -> None:
        actor = self._actor
        try:
            async with clock.timeout(self._config.engine.start_seconds + ACTOR_START_SECONDS):
                await result_of(actor.connect.options(max_task_retries=-1).remote(self._session))
            self._handle(events.TeacherConnected(self._number))
            await result_while_alive(actor.watch.remote(self._session), [actor], self._config.silence_seconds)
        except TimeoutError:
            kill(actor, restart=True)
            raise ActorLost("its actor was silent, or has no node to run on") from None

    async def _score(self, group_id: int, assembly: bytes) -> None:
        self._handle(await result_of(self._actor.score.remote(self._session, self._queue, group_id, assembly)))

    def _lost(self, error: BaseException) -> None:
        if not self._session:
            return
        self._session = ""
        self._tasks.cancel()
        cause = str(error) if isinstance(error, EngineFault | ActorLost) else describe(error)
        self._handle(events.TeacherDown(server=self._number, cause=cause, fatal=isinstance(error, EngineUnusable)))
