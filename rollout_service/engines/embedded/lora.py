"""LoRA for a batch whose rows may each have another adapter, or none. It reads only the run's own plain copies."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from rollout_service.model.files import ADAPTER_CONFIG
from rollout_service.weights.format.adapters import WEIGHTS_FILE
from rollout_service.weights.format.layout import IN_A_LAYER


@dataclass(frozen=True, eq=False)
class LoraWeights:
    factors: dict[torch.nn.Module, tuple[torch.Tensor, torch.Tensor]]  # A and B, by the layer that they change
    scale: float


class LoraLayers:
    """Hooks on a model's linear layers. Call `use` before each forward pass."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._layers = {
            match["path"]: module for name, module in model.named_modules() if (match := IN_A_LAYER.fullmatch(name))
        }
        self._hooked: set[torch.nn.Module] = set()
        self._rows: dict[LoraWeights, torch.Tensor] = {}
        self._batch_size = 0

    def read(self, folder: str, *, device: str, dtype: torch.dtype) -> LoraWeights:
        """Reads an adapter's weights. It changes nothing, so it may run during a step."""
        config = json.loads(Path(folder, ADAPTER_CONFIG).read_bytes())
        tensors = {name: each.to(device, dtype) for name, each in load_file(Path(folder, WEIGHTS_FILE)).items()}
        factors = {}
        for name, down in tensors.items():
            if name.endswith(".lora_A.weight"):
                layer = self._layers[name.removeprefix("base_model.model.model.").removesuffix(".lora_A.weight")]
                factors[layer] = down, tensors[name.replace(".lora_A.", ".lora_B.")]
        return LoraWeights(factors, config["lora_alpha"] / config["r"])

    def use(self, adapters: list[LoraWeights | None], device: str) -> None:
        """Sets the adapter of each row of the next forward pass."""
        self._batch_size = len(adapters)
        self._rows = {}
        for adapter in set(filter(None, adapters)):
            rows = [row for row, each in enumerate(adapters) if each is adapter]
            self._rows[adapter] = torch.tensor(rows, device=device)
            for layer in adapter.factors.keys() - self._hooked:
                layer.register_forward_hook(self._add)
                self._hooked.add(layer)

    def _add(self, layer: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        for adapter, rows in self._rows.items():
            if layer in adapter.factors:
                down, up = adapter.factors[layer]
                # A MoE block's shared expert is given its tokens in one long row.
                given = inputs[0].reshape(self._batch_size, -1, down.shape[1])[rows]
                output.view(self._batch_size, -1, len(up)).index_add_(
                    0, rows, given @ down.T @ up.T, alpha=adapter.scale
                )
