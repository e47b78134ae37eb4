"""Whether an engine's log-probs are those of the reference model's present weights."""

from collections.abc import Callable

from rollout_service.cli.selftest.reference import Reference
from rollout_service.cli.selftest.report import CheckFailed
from rollout_service.cli.verify import AS_CONFIGURED, EXACT, ROUNDING, Gaps, gaps_of, misreading
from rollout_service.config.schema import Config
from rollout_service.records import Sample

# The largest mean gaps that count as a match. An altered model writes nonsense, on which rounding weighs more.
FLOAT32_LIMIT = 10 * EXACT
ALTERED_LIMIT = 0.25
MAX_LIMIT = 0.75
MARGIN = 3  # how many times the limit an ignored update must be off, or else the comparison proves nothing


class Comparison:
    def __init__(self, config: Config, reference: Reference) -> None:
        self._sampling = config.sampling
        self.reference = reference
        engine = config.engine
        quantized = engine.flags.get("quantization") or engine.flags.get("kv_cache_dtype") not in (None, "auto")
        noise = 1 / min(config.sampling.temperature or 1, 1)  # a low temperature magnifies the logits' errors
        if quantized:
            noise *= 3
        self.limit = min(noise * ALTERED_LIMIT, MAX_LIMIT)
        self._starting_limit = min(noise * ROUNDING, MAX_LIMIT)
        self.in_float32 = engine.dtype == "float32" and not quantized
        if self.in_float32:
            self.limit = FLOAT32_LIMIT
            self._starting_limit = FLOAT32_LIMIT

    def gap(self, samples: list[Sample]) -> float:
        """The mean, over their tokens."""
        return float(self._gaps(samples)[AS_CONFIGURED].mean())

    def tells_apart(self, gap: float) -> bool:
        """Whether weights that are this far off are sure to fail."""
        return gap >= MARGIN * self.limit

    def at_the_start(self, samples: list[Sample]) -> str:
        """Describes the match, or raises `CheckFailed`."""
        gaps = self._gaps(samples)
        gap = float(gaps[AS_CONFIGURED].mean())
        text = _described(gap, self._starting_limit)
        if cause := misreading(gaps):
            raise CheckFailed(
                f"{text}. Likely cause: {cause}",
                "do not train on these log-probs. Remove what changes sampling from engine.args and the environment.",
            )
        if not gap <= self._starting_limit:  # so that NaN fails
            raise CheckFailed(
                f"{text}. No temperature or truncation explains it: the engine computes another model.",
                "remove engine.args one by one. On SGLang, try another engine.args.attention_backend.",
            )
        return text

    def after_update(self, samples: list[Sample], undo: Callable[[], None], way_out: str) -> str:
        """Describes the match, or raises `CheckFailed`. `undo` puts the reference back on the weights from before."""
        gap = self.gap(samples)
        text = _described(gap, self.limit)
        if gap <= self.limit:
            return text
        undo()
        old_gap = self.gap(samples)
        if old_gap <= self.limit:
            cause = f"The engine ignored the update: its log-probs are still the old weights' (gap {old_gap:.2g})."
        else:
            cause = f"Nor do the old weights fit (gap {old_gap:.2g}): the update was applied only in part, or wrongly."
        raise CheckFailed(f"{text}. {cause}", way_out)

    def after_release(self, samples: list[Sample], way_out: str) -> str:
        """Describes the match, or raises `CheckFailed`."""
        gap = self.gap(samples)
        text = _described(gap, self.limit)
        if not gap <= self.limit:
            raise CheckFailed(f"{text}. The engine lost its weights while its memory was released.", way_out)
        return text

    def _gaps(self, samples: list[Sample]) -> Gaps:
        return gaps_of(self.reference.model, samples, version=int(samples[0].versions[0]), sampling=self._sampling)


def _described(gap: float, limit: float) -> str:
    return f"mean gap to transformers {gap:.2g}, limit {limit:.2g}"
