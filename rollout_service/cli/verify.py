"""`rollout-service verify`: recomputes delivered log-probs in float32, and names the likely cause of a gap."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from rollout_service.client.sync import connect
from rollout_service.client.tensors import BatchSequence, TensorMaker
from rollout_service.config.sampling import SamplingConfig
from rollout_service.config.schema import Config
from rollout_service.engines.embedded.model import truncated
from rollout_service.errors import ConfigError, describe, printable, storage_errors
from rollout_service.images.vision import Vision, vision_of
from rollout_service.logprobs.forward import score_tokens, token_logprobs
from rollout_service.model.files import folder_of
from rollout_service.records import NO_VERSION, Sample, TokenSequence

# Mean absolute gaps: float32's noise lies below the first, and bfloat16's below the second.
EXACT = 1e-3
ROUNDING = 0.08
TEMPERATURES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2, 1.5, 2.0)
_MAX_GAP = 100  # a token that truncation rules out would have an infinite one
_CONNECT_SECONDS = 30
AS_CONFIGURED = "as configured"
_FITS_TEMPERATURE = "temperature. The log-probs fit"
Gaps = dict[str, torch.Tensor]  # for each token, under each convention for the log-probs
_ARRAYS = ("prompt_ids", "response_ids", "logprobs", "versions", "loss_mask")


def verify(config: Config, source: str, weights: str | None, version: int | None, limit: int) -> int:
    """Checks up to `limit` samples from `source`, a service's address or an export. Returns the exit code."""
    if not config.engine.makes_tokens:
        raise ConfigError("verify recomputes the log-probs of tokens, and this kind of engine makes none.")
    fetched = _fetch(source, limit)
    samples = [sequence for _, sequence in fetched]
    versions = sorted({int(each) for sample in samples for each in sample.versions} - {NO_VERSION})
    if version is None:
        version = versions[-1] if weights else config.start_step
    if version not in versions:
        raise ConfigError(
            f"The samples have tokens of versions {versions} only. Give one as --version, with --weights."
        )
    vision = None
    if any(sample.images for sample in samples):
        vision, cause = vision_of(folder_of(config.model, with_weights=False))
        if not vision:
            raise ConfigError(f"The samples have images, but {cause}.")
    model = _load(weights or config.model, vision)
    by_set: dict[str, list[TokenSequence]] = {}
    for name, sequence in fetched:
        if version in sequence.versions:
            by_set.setdefault(name, []).append(sequence)
    all_fine = True
    for name, own in by_set.items():  # each may have a sampling of its own
        gaps = gaps_of(model, own, version=version, sampling=config.sampling_in(name), vision=vision)
        gap = gaps[AS_CONFIGURED]
        where = printable(f" in {name}") if len(by_set) > 1 else ""
        print(f"{len(gap)} tokens of version {version}{where}: mean gap {gap.mean():.2g}, largest {gap.max():.2g}")
        fine, verdict = _explain(gaps, config.engine.advice.get("temperature", ""))
        print(verdict)
        all_fine = all_fine and fine
    return 0 if all_fine else 1


@torch.no_grad()
def gaps_of(
    model: PreTrainedModel,
    samples: Iterable[TokenSequence | Sample],
    *,
    version: int,
    sampling: SamplingConfig,
    vision: Vision | None = None,
    explain: bool = True,
) -> Gaps:
    """Compares this version's log-probs with a trainer's. To `explain` a gap, a second pass tries other conventions."""
    maker = TensorMaker(columns=[], vision=vision, temperature=sampling.temperature or 1.0, device=model.device)
    members = [_member_of(sample, version) for sample in samples if version in sample.versions]

    def gaps(logprobs_of: Callable[[dict[str, torch.Tensor]], torch.Tensor]) -> torch.Tensor:
        calls = (maker.packed([member]) for member in members)
        parts = [(logprobs_of(each) - each["logprobs"][..., None])[each["loss_mask"]] for each in calls]
        return torch.cat(parts).abs().clamp(max=_MAX_GAP).cpu()

    configured = gaps(lambda tensors: token_logprobs(model, tensors)[..., None])[:, 0]
    if not explain or configured.mean() < EXACT:
        return {AS_CONFIGURED: configured}
    conventions = _conventions(sampling)

    def score(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.cat([logprobs_of(logits).gather(1, targets[:, None]) for logprobs_of in conventions.values()], 1)

    others = gaps(lambda tensors: score_tokens(model, tensors, score))
    return {AS_CONFIGURED: configured} | dict(zip(conventions, others.T, strict=True))


def _member_of(sample: TokenSequence | Sample, version: int) -> BatchSequence:
    """Returns a sequence as a batch would have it, with only this version's tokens in its `loss_mask`."""
    arrays = {name: getattr(sample, name) for name in _ARRAYS} | {"loss_mask": sample.versions == version}
    sequence = TokenSequence(**arrays, images=sample.images)
    owner = Sample(group_id=0, sequences=[sequence], text="", finish_reason="stop", seed=0, reward=0.0, scores={})
    return BatchSequence(0, owner, sequence)


def misreading(gaps: Gaps, advice: str = "") -> str | None:
    """Returns the likely cause of the gap, if another convention for log-probs than the configured one fits.

    `advice` is added if the log-probs were taken before the temperature.
    """
    means = {convention: float(each.mean()) for convention, each in gaps.items()}
    gap = means[AS_CONFIGURED]
    best = min(means, key=means.__getitem__)
    if gap >= EXACT and means[best] < min(gap / 2, ROUNDING):
        cause = f"{best}. Read that way, the mean gap is {means[best]:.2g}."
        return f"{cause} {advice}" if advice and best.startswith(f"{_FITS_TEMPERATURE} 1,") else cause
    return None


def _fetch(source: str, limit: int) -> list[tuple[str, TokenSequence]]:
    """Returns the sequences of up to `limit` samples, each with the name of its set."""
    if "://" in source:
        # Fetching acknowledges nothing, so a trainer is not disturbed.
        with connect(source, timeout=_CONNECT_SECONDS) as client:
            groups = client.batch(client.status().next_step).groups
        samples = [(group.source, sample) for group in groups for sample in group.samples][:limit]
        return [(name, sequence) for name, sample in samples for sequence in sample.sequences]
    files = sorted(Path(source).glob("batch-*.parquet"))
    if not files:
        raise ConfigError(f"--samples: {source} is neither a service's address nor a folder that --out wrote.")
    table = pq.ParquetFile(files[0]).read([*_ARRAYS, "images", "source", "earlier_sequences"])
    rows = table.filter(table["response_ids"].is_valid()).slice(0, limit).to_pylist()  # a failed group may have none
    return [(row["source"], sequence) for row in rows for sequence in _sequences_in(row, Path(source))]


def _sequences_in(row: dict[str, Any], folder: Path) -> Iterator[TokenSequence]:
    sequences = [*row.get("earlier_sequences", ()), row]  # older exports have none
    for sequence, paths in zip(sequences, row.get("images") or [()] * len(sequences), strict=True):
        arrays: dict[str, Any] = {name: np.array(sequence[name]) for name in _ARRAYS}
        with storage_errors(folder):
            yield TokenSequence(**arrays, images=[(folder / path).read_bytes() for path in paths])


def _load(weights: str, vision: Vision | None) -> PreTrainedModel:
    loader = AutoModelForImageTextToText if vision else AutoModelForCausalLM
    try:
        model = loader.from_pretrained(folder_of(weights, with_weights=True), dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot load {weights}: {describe(error)}") from None
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def _conventions(sampling: SamplingConfig) -> dict[str, Callable[[torch.Tensor], torch.Tensor]]:
    """Returns other ways to make log-probs of logits that have the configured temperature, by the cause they show."""
    temperature = sampling.temperature or 1.0
    conventions: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {}
    if sampling.truncates:
        cause = "top-p or top-k. The engine reports log-probs renormalized after truncation"
        conventions[cause] = lambda logits: truncated(logits.log_softmax(-1), sampling.top_p, sampling.top_k)
    for other in TEMPERATURES:
        if other != temperature:
            cause = f"{_FITS_TEMPERATURE} {other:g}, where the config says {temperature:g}"
            conventions[cause] = functools.partial(_scaled_logprobs, factor=temperature / other)
    return conventions


def _scaled_logprobs(logits: torch.Tensor, factor: float) -> torch.Tensor:
    return (logits * factor).log_softmax(-1)


def _explain(gaps: Gaps, advice: str) -> tuple[bool, str]:
    """Returns whether the log-probs are fine, and a sentence on why."""
    gap = float(gaps[AS_CONFIGURED].mean())
    if gap < EXACT:
        return True, "The log-probs match."
    if cause := misreading(gaps, advice):
        return False, f"Likely cause: {cause}"
    if gap < ROUNDING:
        return True, (
            "Likely cause: dtype. A gap of this size is usual for an engine in bfloat16 or float16. "
            "If the engine runs in float32, the weights differ slightly, as those of a neighbouring version do."
        )
    return (
        False,
        "Likely cause: wrong weights. No temperature or truncation explains it: check --weights and --version.",
    )
