"""LoRA adapters on SGLang."""

from rollout_service.engines.engine import EngineSpec


def lora_flags(spec: EngineSpec, model: str) -> dict[str, object]:
    """For the server's command line."""
    lora = spec.config.engine.lora
    if not lora:
        return {}
    return {"enable-lora": True, "max-lora-rank": lora.max_rank, "lora-target-modules": lora.target_modules or "all"}
