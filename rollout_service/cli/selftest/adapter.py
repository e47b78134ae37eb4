"""A random LoRA adapter on the reference model."""

import importlib.util
from pathlib import Path

import torch
from transformers import PreTrainedModel

from rollout_service.cli.selftest.report import CheckSkipped
from rollout_service.config.engines.base import LoraConfig
from rollout_service.errors import describe
from rollout_service.weights.format.adapters import target_modules

_VISION = r".*\.(vision\w*|visual)\..*"  # its layers have the same names, and engines take no adapter there
_FIRST_STRENGTH = 1 / 16  # of PEFT's own random weights


class RandomAdapter:
    """It changes the model in place until it is closed. It starts weak, since a strong one amplifies rounding."""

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
        """Makes its change to each layer so many times larger."""
        for name, parameter in self._wrapped.named_parameters():
            if "lora_B" in name:
                parameter.data *= factor

    def save(self, folder: Path) -> Path:
        self._wrapped.save_pretrained(folder, save_embedding_layers=False)
        return folder

    def close(self) -> None:
        """Leaves the model as it was. It may be called again."""
        self._wrapped.unload()
