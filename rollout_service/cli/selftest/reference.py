"""The model in transformers that stands in for the trainer. It stays on the CPU, since the GPUs may all be taken."""

import importlib.util
import shutil
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from rollout_service.cli.selftest.report import CheckSkipped
from rollout_service.config.engines.base import LoraConfig
from rollout_service.config.schema import Config
from rollout_service.errors import describe
from rollout_service.model.files import folder_of, inspect_model, weight_files
from rollout_service.weights.format.adapters import target_modules
from rollout_service.weights.format.conversion import save_for_engines

FLOAT32_UP_TO_BYTES = 4 * 2**30  # a larger checkpoint is computed in its own dtype
VECTOR_CHANGE = 0.25  # the most by which an entry of a norm or a bias changes, as a share of it
_SHARD_SIZE = "2GB"  # a shard is copied as it is written
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_VISION = r".*\.(vision\w*|visual)\..*"  # its layers have the same names, and engines take no adapter there
_FIRST_STRENGTH = 1 / 16  # of PEFT's own random weights


class Reference:
    """The reference model, which switches exactly between its starting weights and changed ones, with no second copy.

    Every parameter differs between the two, so that an update is wrong if it misses any:

    - Matrices are negated. In most transformers the signs cancel if all are, so a trained model stays as well
      conditioned as it was, and its rounding errors as small. One that keeps its sign wrecks it.
    - The embeddings and the head are shifted by one token, which makes it another model.
    - Vectors are scaled, entry by entry.
    """

    def __init__(self, config: Config, scratch: Path) -> None:
        """Raises `CheckSkipped` for a model that cannot be loaded here."""
        self._starting_folder = folder_of(config.model, with_weights=True)
        self._changed_folder = scratch / "changed-model"
        self._saved = False
        self.model = _load(self._starting_folder, config)
        self.changed = False
        generator = torch.Generator().manual_seed(0)
        vectors = (parameter for parameter in self.model.parameters() if parameter.ndim < 2)
        self._other_vectors = {vector: _scaled(vector, generator) for vector in vectors}

    def switch(self) -> None:
        """Goes from the starting weights to the changed ones, or back."""
        self.changed = not self.changed
        for parameter in self.model.parameters():
            if parameter in self._other_vectors:
                other = self._other_vectors[parameter]
                self._other_vectors[parameter] = parameter.data
                parameter.data = other
            else:
                parameter.data.neg_()
        # A set, since the two may be tied.
        for table in {self.model.get_input_embeddings().weight, self.model.get_output_embeddings().weight}:
            table.data = table.data.roll(1 if self.changed else -1, dims=0)

    def check_disk(self) -> None:
        """Raises `CheckSkipped` if `folder` would find no room for the changed weights."""
        needed = sum(parameter.nbytes for parameter in self.model.parameters())
        free = shutil.disk_usage(self._changed_folder.parent).free
        if not self._saved and free < 1.1 * needed:
            raise CheckSkipped(
                f"a checkpoint takes {needed / 2**30:.1f} GiB, and the temporary folder has {free / 2**30:.1f} free. "
                "Set TMPDIR to a larger disk."
            )

    def folder(self) -> Path:
        """Returns a checkpoint of the present weights, which it saves if need be."""
        if not self.changed:
            return self._starting_folder
        if not self._saved:
            save_for_engines(self.model, self.model.state_dict(), self._changed_folder, max_shard_size=_SHARD_SIZE)
            self._saved = True
        return self._changed_folder


def _load(folder: Path, config: Config) -> PreTrainedModel:
    if inspect_model(config.model).quantization:
        raise CheckSkipped("the checkpoint is quantized. Name the model that it was made from, as model=...")
    size = sum(file.stat().st_size for file in weight_files(folder))
    in_float32 = size <= FLOAT32_UP_TO_BYTES or config.engine.dtype == "float32"
    # Twice the model, since transformers copies fused experts to load and to save them.
    _check_memory(4 * size if in_float32 else 2 * size)
    try:
        architecture = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        _override(architecture, config.engine.model_overrides)
        dtype = torch.float32 if in_float32 else "auto"
        loader = AutoModelForImageTextToText if _is_only_a_vision_model(architecture) else AutoModelForCausalLM
        return loader.from_pretrained(folder, config=architecture, dtype=dtype, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise CheckSkipped(f"transformers cannot load the model: {describe(error)}") from None


def _is_only_a_vision_model(architecture: PreTrainedConfig) -> bool:
    """Whether transformers has no class for this vision model's language part alone."""
    return hasattr(architecture, "vision_config") and type(architecture) not in MODEL_FOR_CAUSAL_LM_MAPPING


def _check_memory(needed: int) -> None:
    available = psutil.virtual_memory().available
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    if limit.isdecimal():  # in a container, psutil reports the host's
        available = min(available, int(limit))
    if available < needed:
        raise CheckSkipped(
            f"transformers needs up to {needed / 2**30:.1f} GiB of host memory for this model, and "
            f"{available / 2**30:.1f} are available. Name a smaller one of its family, as model=..."
        )


def _override(architecture: PreTrainedConfig, overrides: dict[str, Any]) -> None:
    """Applies the engine's changes to the model's config, such as YaRN, which changes every log-prob."""
    for key, value in overrides.items():
        current = getattr(architecture, key, None)
        if isinstance(current, PreTrainedConfig):
            current.update(value)
        elif key in ("rope_scaling", "rope_parameters") and current and value:
            architecture.rope_parameters = current | value
        else:
            setattr(architecture, key, value)


def _scaled(vector: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    factors = 1 + VECTOR_CHANGE * (2 * torch.rand(vector.shape, generator=generator) - 1)
    return (vector.data * factors).bfloat16().to(vector.dtype)  # so that an engine in bfloat16 need not round it


class RandomAdapter:
    """A random LoRA adapter, on the model until it is closed. It starts weak, since strength amplifies rounding."""

    def __init__(self, model: PreTrainedModel, lora: LoraConfig) -> None:
        if not importlib.util.find_spec("peft"):
            raise CheckSkipped("making an adapter needs PEFT. Install rollout-service[lora].")
        import peft

        settings = peft.LoraConfig(
            r=lora.max_rank,
            lora_alpha=lora.max_rank,
            target_modules=target_modules(lora, model.config.get_text_config().to_dict()),
            exclude_modules=_VISION if hasattr(model.config, "vision_config") else None,
            init_lora_weights=False,  # random, where the usual ones change nothing
        )
        torch.manual_seed(0)
        try:
            self._wrapped = peft.get_peft_model(model, settings).eval()
        except ValueError as error:
            raise CheckSkipped(f"name the model's layers in engine.lora.target_modules. {describe(error)}") from None
        self.scale(_FIRST_STRENGTH)

    def scale(self, factor: float) -> None:
        """Multiplies the adapter's change to each layer by `factor`."""
        for name, parameter in self._wrapped.named_parameters():
            if "lora_B" in name:
                parameter.data *= factor

    def save(self, folder: Path) -> Path:
        self._wrapped.save_pretrained(folder, save_embedding_layers=False)
        return folder

    def close(self) -> None:
        """Takes the adapter off the model. A second call does nothing."""
        self._wrapped.unload()
