"""The client. Its methods may be called from several threads, so a trainer can prefetch."""

import contextlib
import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, Union

from msgspec.structs import replace

from rollout_service import clock, protocol
from rollout_service.client.batch import Batch
from rollout_service.client.link import Link
from rollout_service.client.rows import open_group
from rollout_service.client.steering import RowSource, checked_limits, checked_weights, upload_of, whole_number
from rollout_service.errors import BatchTimeout, PromptsExhausted, RolloutError
from rollout_service.protocol import Page, PageQuery
from rollout_service.records import Evaluation, Group, Label, Status

if TYPE_CHECKING:
    from torch import nn

    from rollout_service.weights.send.sender import TensorSender

WeightSource = Union[str, os.PathLike[str], Label, "nn.Module", Mapping[str, Any], Iterable[tuple[str, Any]]]
POLL_SECONDS = 1.0  # that the service may hold a request for a page


def connect(
    url: str | os.PathLike[str], timeout: float = 600, *, token: str | None = None, reconnect_seconds: float = 60
) -> "Client":
    """Returns a client of a running service, after waiting up to `timeout` seconds for it to start.

    `url` may also be the run's `run_dir`, or the link that the service prints. The token of a service that this user
    runs on this machine is found unaided. Later calls retry through `reconnect_seconds` without an answer.
    """
    link = Link(url, token, reconnect_seconds)
    link.get("/v1/status", Status, clock.now() + timeout)
    link.watch_for_the_end()
    return Client(link)


class Client:
    """A trainer's link to a service. Get one from `connect` or `launch`."""

    def __init__(self, link: Link, on_close: Callable[[], None] = lambda: None) -> None:
        self._link = link
        self._on_close = on_close
        self._lineage: int | None = None  # taken at first use, so that ranks may connect before one rewinds
        self._sender: TensorSender | None = None
        self._saw_the_end = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        """The service's address."""
        return self._link.url

    def batch(
        self, step: int, *, rank: int = 0, world_size: int = 1, keep_groups: bool = False, timeout: float | None = None
    ) -> Batch:
        """Waits for a step's batch, and returns it or this rank's share. It is the same batch until acknowledged.

        Ranks get equally many samples. With `keep_groups` they get whole groups, and about equally much to compute.
        """
        query = PageQuery(
            step=whole_number("step", step),
            rank=whole_number("rank", rank),
            world_size=whole_number("world_size", world_size),
            keep_groups=bool(keep_groups),
            whole=True,
        )
        pages = list(self._pages(query, timeout))
        last = pages[-1]
        assert last.stats
        return Batch(
            step=query.step,
            groups=[open_group(group, self._link.row) for page in pages for group in page.groups],
            stats=last.stats,
            loss_tokens=last.loss_tokens,
            metrics=last.metrics,
            _lengths_by_rank=last.lengths_by_rank or (),
            _shared_by_rank=last.shared_by_rank or (),
            _packs=last.packs,
            _shares=last.shares,
            _temperature=last.temperature,
        )

    def groups(self, step: int, *, timeout: float | None = None) -> Iterator[Group]:
        """Yields the groups of a step's batch, each as soon as it is certain to be in it."""
        for page in self._pages(PageQuery(whole_number("step", step)), timeout):
            yield from (open_group(group, self._link.row) for group in page.groups)

    def update_weights(self, weights: WeightSource, version: int, *, address: str | None = None) -> None:
        """Sends new weights, and acknowledges the steps before `version`. Returns once an engine has them.

        With a model that FSDP2 has sharded, every rank calls this. Otherwise one does.
        """
        self._set_weights(weights, whole_number("version", version), rewind=False, address=address)

    def rewind(self, step: int, weights: WeightSource, *, address: str | None = None) -> None:
        """Takes the run back to `step`, with these weights. Batches from there are made anew, from the same prompts."""
        self._set_weights(weights, whole_number("step", step), rewind=True, address=address)

    def ack(self, step: int) -> None:
        """Acknowledges this step and all before it."""
        self._link.call(protocol.Acknowledge(step=whole_number("step", step), **self._stamp()))

    def pause(self, release_memory: bool = False) -> None:
        """Pauses generation, and returns once every engine has stopped. Open samples keep their tokens."""
        self._link.call(protocol.Pause(release_memory=bool(release_memory), **self._stamp()))

    def resume(self) -> None:
        """Ends a pause."""
        self._link.call(protocol.Resume(**self._stamp()))

    def evaluate(self, name: str | None = None) -> Evaluation:
        """Runs a held-out set on the current version."""
        result: Evaluation = self._link.call(protocol.Evaluate(name=name, **self._stamp()), Evaluation)
        return result

    def steer(
        self, *, weights: Mapping[str, float] | None = None, max_new_tokens: int | Mapping[str, int] | None = None
    ) -> None:
        """Changes the mixing ratios and token limits of the named training sets, for groups admitted from now on.

        Other sets stay as they are, but a bare `max_new_tokens` is for all. The change outlasts a resume.
        """
        ratios = {} if weights is None else checked_weights(weights)
        limits = {} if max_new_tokens is None else checked_limits(max_new_tokens)
        self._link.call(protocol.Steer(weights=ratios, max_new_tokens=limits, **self._stamp()))

    def add_rows(self, rows: RowSource, name: str | None = None) -> list[str]:
        """Adds dicts, or a file's rows, to the training set `name`: all or none. Returns their prompt ids.

        They are durable when it returns, and come at the end of the current epoch.
        """
        content, file = upload_of(rows)
        call = protocol.AddRows(upload=self._link.upload_rows(content), name=name, file=file, **self._stamp())
        added = self._link.call(call, protocol.AddedRange)
        self._saw_the_end = False
        return [f"{added.name}:{added.first + index}" for index in range(added.rows)]

    def status(self) -> Status:
        """Returns the run's progress and main settings. A trainer that restarts goes on from its `next_step`."""
        return self._link.get("/v1/status", Status)

    def close(self) -> None:
        """Closes the client, and stops the service if `launch` started it."""
        if self._link.closed:
            return
        if self._saw_the_end:  # the service need not wait for the last acknowledgement
            with contextlib.suppress(RolloutError):
                self._link.call(protocol.Leave(**self._stamp()), deadline=0)
        self._link.closed = True
        self._sender = None
        self._on_close()

    def _stamp(self) -> dict[str, Any]:
        """Returns the two fields that every `Call` has."""
        return {"id": uuid.uuid4().hex, "lineage": self._lineage}

    def _pages(self, query: PageQuery, timeout: float | None) -> Iterator[Page]:
        began = clock.now()
        unblocked_at = began  # when the batch last waited for anything but the trainer itself
        deadline = None if timeout is None else began + timeout
        query = replace(query, lineage=self._lineage, compact=True)
        while True:
            wait = POLL_SECONDS if deadline is None else min(max(deadline - clock.now(), 0), POLL_SECONDS)
            try:
                page = self._link.page(replace(query, wait=round(wait, 3)), deadline)
            except PromptsExhausted:
                self._saw_the_end = True
                raise
            if self._lineage is None:
                self._lineage = page.lineage
            query = replace(query, start=query.start + len(page.groups), lineage=page.lineage)
            now = clock.now()
            if page.timeout is None:
                unblocked_at = now
            give_up_at = unblocked_at + (page.timeout or math.inf) if deadline is None else deadline
            if not page.waiting_for:
                yield page
            elif now >= give_up_at:
                raise BatchTimeout(f"After {now - began:.1f} s, batch {query.step} still waits for {page.waiting_for}.")
            if page.stats:
                return

    def _set_weights(self, weights: WeightSource, version: int, *, rewind: bool, address: str | None) -> None:
        call = protocol.SetWeights(version=version, rewind=rewind, **self._stamp())
        if isinstance(weights, str | os.PathLike):
            self._lineage = self._link.call(replace(call, path=os.path.abspath(os.path.expanduser(weights))), int)
        elif isinstance(weights, Label):
            self._lineage = self._link.call(replace(call, label=str(weights.text)), int)
        else:
            from rollout_service.weights.send.sender import TensorSender

            self._sender = self._sender or TensorSender(self._link)
            self._lineage = self._sender.send(call, weights, address)
