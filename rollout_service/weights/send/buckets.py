"""A trainer's tensors under the checkpoint's names, in buckets, and the checks that they must pass."""

import re
from collections.abc import Iterable, Iterator

import torch
from torch.distributed.tensor import DTensor

from rollout_service.errors import InvalidRequest, WeightsRefused
from rollout_service.weights.format.conversion import Converter
from rollout_service.weights.format.layout import WORD_BYTES, Checksum, Layout, not_finite
from rollout_service.weights.send.source import Named

BUCKET_BYTES = 256 * 2**20  # about what an engine holds beside its weights
_ROUTER = re.compile(r"\.(gate|router)\.")
_WHERE = "The update"
Bucket = list[Named]


def buckets_of(tensors: Iterable[Named], layout: Layout, converter: Converter) -> Iterator[Bucket]:
    """Converts tensors to the checkpoint's form, and yields copies in buckets, on the first tensor's device."""
    bucket: Bucket = []
    size = 0
    device = None
    for given_name, given in tensors:
        if isinstance(given, DTensor):
            raise InvalidRequest(f"{given_name} is sharded, but comes from a generator. Pass the model, or a list.")
        device = device or given.device
        for name, tensor in converter.convert(given_name, given.detach()).items():
            if layout.is_spare(name):
                continue
            # An engine may fuse some projections of one attention layer only if they come in one bucket.
            if size >= BUCKET_BYTES and _parent(name) != _parent(bucket[-1][0]):
                yield bucket
                bucket = []
                size = 0
            # A copy, since a generator may reuse its buffer.
            bucket.append((name, tensor.to(device, copy=True, memory_format=torch.contiguous_format)))
            size += tensor.nbytes
    if bucket:
        yield bucket


def in_dtype(bucket: Bucket, dtype: str | None) -> Bucket:
    """Rounds float32 matrices to the engines' dtype, as the engines would, so that half the bytes travel.

    Vectors and a MoE model's routers stay as they are. They are small, and engines keep some of them in float32.
    """

    def is_rounded(name: str, tensor: torch.Tensor) -> bool:
        return tensor.dtype == torch.float32 and tensor.ndim > 1 and not _ROUTER.search(name)

    if not dtype:
        return bucket
    return [(name, tensor.to(getattr(torch, dtype)) if is_rounded(name, tensor) else tensor) for name, tensor in bucket]


class Inspection:
    """Checks an update's shapes and values as its buckets pass by, and takes its digest."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._checksums: dict[str, Checksum] = {}
        self.digest = ""  # until the pass has ended
        self.partial = True  # whether an optional part may be left out

    def of(self, buckets: Iterable[Bucket]) -> Iterator[Bucket]:
        """Yields each bucket once it is checked, and then checks that none is missing. Raises `WeightsRefused`."""
        for bucket in buckets:
            self._add(bucket)
            yield bucket
        self.partial = self._layout.check_complete(self._checksums, _WHERE, needs_buffers=False)
        self.digest = self._layout.digest(self._checksums)

    def _add(self, bucket: Bucket) -> None:
        self._layout.check_shapes({name: tuple(tensor.shape) for name, tensor in bucket}, _WHERE)
        figures = torch.stack([_figures(tensor) for _, tensor in bucket]).tolist()  # one wait for the GPU
        for (name, tensor), (finite, rounded, exact) in zip(bucket, figures, strict=True):
            if name in self._checksums:
                raise WeightsRefused(f"{_WHERE} has {name} twice.")
            if not finite and tensor.numel() > 1:
                raise not_finite(name, _WHERE)
            narrow = tensor.is_floating_point() and tensor.dtype != torch.float32
            self._checksums[name] = Checksum(rounded, None if narrow else exact)


def _parent(name: str) -> str:
    return name.rsplit(".", 2)[0]


def _figures(tensor: torch.Tensor) -> torch.Tensor:
    """Returns whether a tensor is finite, and the two sums that `weights/format/files.py` takes of a stored tensor."""
    rounded = tensor.to(torch.bfloat16) if tensor.is_floating_point() else tensor
    extremes = torch.stack(rounded.aminmax()) if rounded.numel() else rounded
    finite = extremes.isfinite().all()
    rounded_sum = _sum_of_words(rounded)
    return torch.stack([finite.long(), rounded_sum, rounded_sum if rounded is tensor else _sum_of_words(tensor)])


def _sum_of_words(tensor: torch.Tensor) -> torch.Tensor:
    data = tensor.reshape(-1).view(torch.uint8)
    if len(data) % WORD_BYTES:
        data = torch.nn.functional.pad(data, (0, -len(data) % WORD_BYTES))
    return data.view(torch.int64).sum()
