"""The extension of vLLM's workers: log-probs from before top-p and top-k, and tensors from the trainer's group."""
# ruff: noqa: SLF001  (neither vLLM's sampler nor a torch group apart from the default one has a public way in)

import contextlib
import datetime
import functools
import ipaddress
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed
from vllm.distributed import weight_transfer
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

dist: Any = distributed  # which classes it has depends on the build
TIMEOUT = datetime.timedelta(minutes=5)
# These are buffers in transformers, so a trainer that sends only parameters leaves them out.
_MAY_BE_LEFT_OUT = ("e_score_correction_bias", "expert_bias", "layer_scalar")


class Extension:
    """The class for `--worker-extension-cls`. vLLM mixes it into each worker."""

    device: torch.device

    def init_worker_extension(self) -> None:
        """Installs both additions. vLLM calls this once the worker has its device, before it loads the model."""
        weight_transfer.WeightTransferEngineFactory.register_engine("rollout", GroupReceiver)
        if self.device.type == "cpu":
            from vllm.v1.worker.cpu.sampler import CPUSampler

            CPUSampler._sample_random = _reporting_before_truncation(CPUSampler._sample_random)
        with contextlib.suppress(ImportError):  # this sampler needs Triton, which a CPU may lack
            from vllm.v1.worker.gpu.sample.sampler import Sampler

            Sampler._sample_random = _reporting_before_truncation(Sampler._sample_random)


def _reporting_before_truncation(draw: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    """Wraps a sampler's last step, so that it returns the logits as it got them: after temperature, and whole.

    That step masks the logits by top-p and top-k in place, draws, and returns the tokens with the masked logits, from
    which `processed_logprobs` are computed. The service tests the outcome at each start, so it does not rely on this.
    """

    @functools.wraps(draw)
    def wrapped(
        sampler: object,
        logits: Tensor,
        rows: Tensor,
        rows_on_host: object,
        positions: Tensor,
        top_k: Tensor | None,
        top_p: Tensor | None,
        *others: object,
        **named: object,
    ) -> tuple[Tensor, Tensor]:
        to_mask = logits if top_k is None and top_p is None else logits.clone()
        tokens, _ = draw(sampler, to_mask, rows, rows_on_host, positions, top_k, top_p, *others, **named)
        return tokens, logits

    return wrapped


@dataclass
class _Rendezvous:
    name: str
    address: str
    port: int
    backend: str
    first_rank: int  # of this server's workers
    world_size: int


@dataclass
class _Bucket:
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]


class GroupReceiver(weight_transfer.WeightTransferEngine):  # type: ignore[misc]
    """A weight-transfer backend that joins the trainer's torch.distributed group, by NCCL or gloo.

    vLLM's own `nccl` backend has a communicator that is no such group, for which the trainer would need vLLM installed.
    """

    init_info_cls = _Rendezvous
    update_info_cls = _Bucket
    supports_draft_weight_update = False
    _group: Any = None
    _buffer_device: torch.device

    def init_transfer_engine(self, where: _Rendezvous) -> None:
        """Joins the group, as `ProcessGroup.join` in the service's `weights/send/process_group.py` does."""
        self.shutdown()
        on_gpus = where.backend == "nccl"
        store = dist.TCPStore(where.address, where.port, where.world_size, is_master=False, timeout=TIMEOUT)
        for prefix in (where.name, f"{where.name}/", "cuda/" if on_gpus else "cpu/"):
            store = dist.PrefixStore(prefix, store)
        kind = dist.ProcessGroupNCCL if on_gpus else dist.ProcessGroupGloo
        options = kind.Options() if on_gpus else kind._Options()
        options._timeout = TIMEOUT
        if not on_gpus:
            is_local = ipaddress.ip_address(where.address).is_loopback
            options._devices = [kind.create_device(where.address) if is_local else kind.create_default_device()]
        self._buffer_device = self.device if on_gpus else torch.device("cpu")
        self._group = kind(store, where.first_rank + self.parallel_config.rank, where.world_size, options)

    def start_weight_update(self) -> None:
        if reload.weight_update_active():
            # An update broke off. Layer by layer, vLLM would count its tensors towards this one, and finish too early.
            with contextlib.suppress(RuntimeError):
                reload.finish_reload(self.model, self.model_config, self.device)
        reload.start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, bucket: _Bucket) -> None:
        """Receives the whole bucket before it loads any, so that a tensor which fails leaves no trainer waiting."""
        tensors = [
            torch.empty(shape, dtype=getattr(torch, dtype), device=self._buffer_device)
            for dtype, shape in zip(bucket.dtypes, bucket.shapes, strict=True)
        ]
        for work in [self._group.broadcast([tensor]) for tensor in tensors]:
            work.wait(TIMEOUT)
        self.model.load_weights(zip(bucket.names, tensors, strict=True))

    def finish_weight_update(self) -> None:
        for name, _ in self.model.named_parameters():
            if name.endswith(_MAY_BE_LEFT_OUT):
                mark_loaded(self.model, name)
        reload.finish_reload(self.model, self.model_config, self.device)
        if self.device.type != "cpu":
            torch.accelerator.empty_cache()  # the buckets' memory

    def shutdown(self) -> None:
        if self._group:
            self._group.abort()
            self._group = None
