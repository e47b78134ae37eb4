"""Runs all of an episode's own code in one asyncio task. A move is one call of its `start` or `step`.

Clients that are built on anyio must be closed by the task that opened them, so a task for each move will not do.
"""

import asyncio
import contextvars
import functools
import sys
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from rollout_service import clock
from rollout_service.usercode.guards import present_call

CLOSE_SECONDS = 10  # for an instance's `close`
STOP_SECONDS = 0.5  # for code that has been cancelled to come to its end
P = ParamSpec("P")
T = TypeVar("T")
_threads_of_move: contextvars.ContextVar[set[Future[Any]]] = contextvars.ContextVar("threads_of_move")


class MoveFailed(Exception):
    """A wrapper for what users' code raised, which may be a `SystemExit` that would end the event loop."""

    def __init__(self, error: BaseException, *, timed_out: bool = False) -> None:
        self.error = error
        self.timed_out = timed_out


class _Threads(ThreadPoolExecutor):
    """A thread pool that tracks which of each move's threads are still at work."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = super().submit(function, *args, **kwargs)
        if (threads := _threads_of_move.get(None)) is not None:
            threads.add(future)
            future.add_done_callback(threads.discard)
        return future


@functools.cache
def _watch_threads(loop: asyncio.AbstractEventLoop) -> None:
    # With a limit, calls would wait behind slow ones, and those that hang would use it up.
    loop.set_default_executor(_Threads(sys.maxsize))


@dataclass
class _Waiting:
    move: Callable[[], Awaitable[Any]]
    call: int  # the pool's, which gets the blame for a crash
    answer: asyncio.Future[Any]


class EpisodeTask:
    """Runs an episode's moves in one task, within `seconds` in all, and awaits `close` however they end."""

    def __init__(self, seconds: float, close: Callable[[], Awaitable[None]]) -> None:
        _watch_threads(asyncio.get_running_loop())
        self._seconds_left = seconds
        self._close = close
        self._waiting = asyncio.Queue[_Waiting]()
        self._abandoned_threads: set[Future[Any]] = set()
        self._closing_call: int | None = None  # once `end` has been called
        self._is_closing = False
        self._task = asyncio.create_task(self._live())

    async def make(self, move: Callable[[], Awaitable[T]]) -> T:
        """Runs one move in the episode's task, and returns its result or raises `MoveFailed`."""
        answer: asyncio.Future[T | MoveFailed] = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait(_Waiting(move, present_call.get(), answer))
        ends: list[asyncio.Future[Any]] = [answer, self._task]
        try:
            async with clock.timeout(max(self._seconds_left, 0) + STOP_SECONDS):
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        except TimeoutError as error:  # the move has ignored its cancellation
            raise MoveFailed(error, timed_out=True) from None
        result = answer.result() if answer.done() else self._task.result()
        if isinstance(result, MoveFailed):
            raise result
        return result

    async def end(self) -> None:
        """Cancels any move, and waits for `close`."""
        self._closing_call = present_call.get()
        if not self._is_closing:
            self._task.cancel()
        await asyncio.wait([self._task], timeout=CLOSE_SECONDS + STOP_SECONDS)

    async def hangs(self, least_seconds: float) -> bool:
        """Whether code that cannot be stopped runs on after `end`.

        A thread gets the rest of the episode's time, and at least this long: after an abort, it may just be slow.
        """
        if threads := list(self._abandoned_threads):
            ended = asyncio.gather(*map(asyncio.wrap_future, threads), return_exceptions=True)
            await asyncio.wait([ended], timeout=max(self._seconds_left, least_seconds))
        return not (self._task.done() and all(thread.done() for thread in threads))

    async def _live(self) -> MoveFailed:
        """Runs moves until the episode ends, and then closes it. Returns the failure for any unanswered move."""
        cause: BaseException = asyncio.CancelledError()
        try:
            while self._closing_call is None:
                waiting = await self._waiting.get()
                present_call.set(waiting.call)
                await asyncio.sleep(0)  # the loop reads that at the beginning of each step
                waiting.answer.set_result(await self._attempt(waiting.move))
        except asyncio.CancelledError as error:  # by `end`, or by a task group of the user's in which a task failed
            cause = error
        self._is_closing = True
        if self._closing_call is not None:
            self._task.uncancel()
            present_call.set(self._closing_call)
        try:
            async with clock.timeout(CLOSE_SECONDS):
                await self._close()
        except BaseException as error:  # such a task group raises the true cause only here
            traceback.print_exc()
            cause = error
        return MoveFailed(cause)

    async def _attempt(self, move: Callable[[], Awaitable[T]]) -> T | MoveFailed:
        began = clock.now()
        threads: set[Future[Any]] = set()
        _threads_of_move.set(threads)
        self._abandoned_threads = threads  # unless it returns in time
        try:
            async with clock.timeout(self._seconds_left) as deadline:
                result: T | MoveFailed = await move()
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # users' code may call sys.exit
            result = MoveFailed(error, timed_out=deadline.expired())
        finally:
            self._seconds_left -= clock.now() - began
        if not deadline.expired():
            self._abandoned_threads = set()
        return result
