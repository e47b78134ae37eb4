"""verl's worker of one rank, which also sends its weights to the service."""

import collections
import itertools
import os
from collections.abc import Iterator
from typing import Any

import torch
from verl.single_controller.base.decorator import Dispatch, make_nd_compute_dataproto_dispatch_fn, register
from verl.utils import tensordict_utils
from verl.workers.engine_workers import ActorRolloutRefWorker

from rollout_service.client.sync import Client, connect
from rollout_service.errors import RolloutError
from rollout_service.protocol import CUMEM, Problem
from rollout_service.trainers.verl.rows import MROPE_POSITIONS, nested
from rollout_service.weights.send.source import Named, adapter_source

MINI_BATCH_ROWS = "rollout_service_mini_batch_rows"  # in a batch's `extra_info`, if samples have several sequences


class SendingWorker(ActorRolloutRefWorker):  # type: ignore[misc]
    _rollouts: Client | None = None

    def __init__(self, *args: object, **options: object) -> None:
        os.environ.setdefault(CUMEM, "0")  # as the engines have it. NCCL reads it once, for the trainer's own group
        super().__init__(*args, **options)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)  # type: ignore[untyped-decorator]
    def send_to_service(self, url: str, version: int, *, rewind: bool, first: bool, on_cpu: bool) -> Problem | None:
        """Gathers the weights, which rank 0 sends. Returns its error, which Ray would wrap in one of its own."""
        engine = self.actor.engine
        layered = self.config.rollout.layered_summon
        # Without `base_sync_done`, a model with LoRA would give its frozen base, and no adapter.
        given, lora = engine.get_per_tensor_param(layered_summon=layered, base_sync_done=True)
        tensors: Iterator[Named] = iter(given)
        # So that the service can compare that base with its engines'. A layered summon means that it is too large.
        if lora and first and not layered:
            tensors = itertools.chain(list(tensors), engine.get_per_tensor_param(base_sync_done=False)[0])
        try:
            if torch.distributed.get_rank() == 0:
                self._rollouts = self._rollouts or connect(url)
                moved = ((name, tensor.detach().cpu() if on_cpu else tensor.detach()) for name, tensor in tensors)
                weights: Any = adapter_source(moved, lora) if lora else moved
                if rewind:
                    self._rollouts.rewind(version, weights)
                else:
                    self._rollouts.update_weights(weights, version)
        except RolloutError as error:
            return Problem.of(error)
        finally:
            collections.deque(tensors, maxlen=0)  # each tensor is a gather, in which the other ranks would wait
        return None

    @register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="actor"))  # type: ignore[untyped-decorator]
    def update_actor(self, data: Any) -> Any:
        """Trains as verl does, but cuts mini-batches by the adapter's number of rows, if it gives one."""
        if rows := tensordict_utils.pop(data, key=MINI_BATCH_ROWS, default=None):
            tensordict_utils.assign_non_tensor(data, mini_batch_size=rows)
        return super().update_actor(_with_positions_mended(data))

    @register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="actor"))  # type: ignore[untyped-decorator]
    def compute_log_prob(self, data: Any) -> Any:
        return super().compute_log_prob(_with_positions_mended(data))

    @register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="ref"))  # type: ignore[untyped-decorator]
    def compute_ref_log_prob(self, data: Any) -> Any:
        return super().compute_ref_log_prob(_with_positions_mended(data))


def _with_positions_mended(data: Any) -> Any:
    """Makes the tokens the ragged dimension of a vision model's `position_ids`, as verl expects.

    If all of a rank's rows happen to be equally long, TransferQueue takes the other dimension, and verl would stop.
    """
    if data["position_ids"].dim() == 3:
        values = data["position_ids"].values()
        values = values.reshape(-1, MROPE_POSITIONS, values.shape[-1]).transpose(0, 1).flatten(1)
        data["position_ids"] = nested(values, data["input_ids"].offsets(), jagged_dim=2)
    return data
