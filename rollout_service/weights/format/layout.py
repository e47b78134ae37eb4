"""The names and shapes that a language model's weights must have, and the digest that tells two sets of them apart.

The service and its clients both use these. A digest is taken at the speed of memory, and guards against mistakes, not
against forgery.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from rollout_service.errors import WeightsRefused

Shapes = dict[str, tuple[int, ...]]
WORD_BYTES = 8
OF_THE_BASE = "frozen:"  # in an uploaded adapter, the prefix of the sums of a frozen tensor
# Older checkpoints hold buffers that newer code no longer saves.
_OBSOLETE = re.compile(r"\.(attn\.bias|masked_bias|rotary_emb\.inv_freq)$")
# In checkpoints, but not in `named_parameters()`, since no gradient changes them.
_BUFFER = re.compile(r"\.(e_score_correction_bias|expert_bias|layer_scalar)$")
_MTP = re.compile(r"(^|\.)mtp\.")
_VISION = re.compile(r"(^|\.)(visual|vision_tower|vision_model|multi_modal_projector|embed_vision)\.")
_AUDIO = re.compile(r"(^|\.)(audio_tower|embed_audio)\.")
# Multimodal models put the language model under another prefix in memory than on disk.
IN_A_LAYER = re.compile(
    r"(?P<prefix>model\.language_model|language_model\.model|model)\.(?P<path>layers\.(?P<layer>\d+)\..+)"
)
_FUSED_EXPERTS = re.compile(r"\.experts\.(gate_up_proj|down_proj)$")
_HEAD = "lm_head.weight"
_OTHER_NAMES = "Use the names of its checkpoint, or of its transformers model."
_TRANSPOSED = (
    " transformers saves this family's experts transposed. Send the model itself, or save it as docs/weights.md shows."
)


class Checksum(NamedTuple):
    """The sums of a tensor's bytes as 64-bit words."""

    rounded: int  # of its values as bfloat16, so that a float32 copy of a checkpoint matches it
    exact: int | None  # of the values themselves. None for a float that is narrower than float32


def digest_of(checksums: Mapping[str, Checksum]) -> str:
    """Hashes the tensors' checksums into one string, in the form that the core compares."""

    def hashed(value: object) -> str:
        return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

    names = sorted(checksums)
    digest = hashed([(name, checksums[name].rounded % 2**64) for name in names])
    exact = [checksums[name].exact for name in names]
    if None in exact:
        return digest
    return f"{digest}:{hashed([each % 2**64 for each in exact if each is not None])}"


def not_finite(name: str, where: str) -> WeightsRefused:
    return WeightsRefused(f"{where}: {name} has a NaN or an infinity. Training has probably diverged.")


def is_published_transposed(name: str, config: Mapping[str, Any]) -> bool:
    """Whether transformers 5 transposes the tensor as it loads it, and leaves it so when it saves it."""
    return config.get("model_type") == "qwen3_vl_moe" and bool(_FUSED_EXPERTS.search(name))


class Layout(Struct):
    """The starting model's config and tensor shapes, which every update must fit.

    Each check raises `WeightsRefused`, with a message that begins with `where`.
    """

    config: dict[str, Any]  # as config.json has it
    shapes: Shapes  # empty if they cannot be known: the engines are elsewhere, and the hub is out of reach
    dtype: str | None = None  # of the engines' weights, if it is known to be narrower than float32

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config | (self.config.get("text_config") or {})

    @property
    def has_optional_tensors(self) -> bool:
        return any(self.optional_part(name) or _BUFFER.search(name) for name in self.shapes)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self.shapes.get(self._spelt(name))

    def is_spare(self, name: str) -> bool:
        """Whether engines have no use for the tensor, though a trainer may have it."""
        tied = self._is_tied or (self.shapes and name not in self.shapes)
        return bool(_OBSOLETE.search(name) or (tied and name.endswith(_HEAD)))

    def optional_part(self, name: str) -> str | None:
        """Returns the tensor's part of the model, such as "vision", if transformers may drop that part, or None."""
        in_a_layer = IN_A_LAYER.fullmatch(name)
        layers = self.text_config.get("num_hidden_layers")
        if _MTP.search(name) or (in_a_layer and layers and int(in_a_layer["layer"]) >= layers):
            return "multi-token prediction"
        if _VISION.search(name):
            return "vision"
        return "audio" if _AUDIO.search(name) else None

    def check_shapes(self, shapes: Shapes, where: str) -> None:
        """Refuses a tensor that the model does not have, or has in another shape."""
        for name, shape in shapes.items():
            expected = self.shape_of(name)
            if expected is not None and shape != expected:
                advice = _TRANSPOSED if is_published_transposed(name, self.config) else ""
                raise WeightsRefused(f"{where}: {name} has the shape {list(shape)}, not {list(expected)}.{advice}")
            if expected is None and self.shapes and not self.is_spare(name):
                raise WeightsRefused(f"{where}: the model has no tensor {name!r}. {_OTHER_NAMES}")

    def check_complete(self, names: Iterable[str], where: str, *, needs_buffers: bool) -> bool:
        """Refuses an update that lacks a tensor, other than a whole optional part. Returns whether it is partial."""
        given = set(map(self._spelt, names))
        absent = [name for name in self.shapes if name not in given and not self.is_spare(name)]
        parts_given = {None, *map(self.optional_part, given)}
        missing = [name for name in absent if self.optional_part(name) in parts_given]
        if not needs_buffers:
            missing = [name for name in missing if not _BUFFER.search(name)]
        if missing or not given:
            some = ", ".join(sorted(missing)[:3])
            raise WeightsRefused(f"{where} lacks {len(missing)} of the model's tensors: {some}...")
        if not self.shapes and (lacking := self._layers_without(given)):
            raise WeightsRefused(f"{where} lacks {len(lacking)} of the model's layers, first layer {lacking[0]}.")
        return bool(absent)

    def digest(self, checksums: Mapping[str, Checksum]) -> str:
        """The digest of the tensors that every update has, so that it is the same for a folder and for tensors."""
        return digest_of({self._spelt(name): each for name, each in checksums.items() if self.is_essential(name)})

    def is_essential(self, name: str) -> bool:
        """Whether every update must have this tensor, in whichever form the weights come."""
        return not (self.is_spare(name) or self.optional_part(name) or _BUFFER.search(name))

    @property
    def _is_tied(self) -> bool:
        """Whether the head shares the embeddings' weights at every level of the config."""
        # A multimodal config may say both, and a head that was left out for that would silently stay as it was.
        said = {level.get("tie_word_embeddings") for level in (self.config, self.text_config)}
        return True in said and False not in said

    def _layers_without(self, names: Iterable[str]) -> list[int]:
        """The layers of config.json that have none of these tensors. It is all that can be told without shapes."""
        present = {int(match["layer"]) for name in names if (match := IN_A_LAYER.fullmatch(name))}
        layers = self.text_config.get("num_hidden_layers") or 0
        return [layer for layer in range(layers) if layer not in present] if present else []

    def _spelt(self, name: str) -> str:
        """The name as the starting model has it. GPT-2's published files lack the prefix that saving gives them."""
        if name in self.shapes:
            return name
        other = name.removeprefix("transformer.") if name.startswith("transformer.") else f"transformer.{name}"
        return other if other in self.shapes else name
