"""verl's entry point to the adapter, which adds `trainer.v1.trainer_mode=rollout_service`.

verl loads its plug-ins in every process, also in runs that do not use us, and hides their errors. So this module
imports nothing of verl, and leaves all that can fail to the moment at which the mode is chosen.
"""

import importlib.metadata
from types import ModuleType
from typing import Any

import wrapt

from rollout_service.errors import ConfigError

MODE = "rollout_service"
TESTED_VERSIONS = ("0.9.1",)  # the adapter overrides private methods, which any release may change


def _trainer(config: Any) -> Any:
    version = importlib.metadata.version("verl")
    if version not in TESTED_VERSIONS:
        raise ConfigError(
            f"This adapter is tested on verl {', '.join(TESTED_VERSIONS)}, and uses its private methods. "
            f"You have {version}: run `pip install verl=={TESTED_VERSIONS[-1]}`."
        )
    from rollout_service.trainers.verl.trainer import ServiceTrainer

    return ServiceTrainer(config)


def _register(trainer_base: ModuleType) -> None:
    getattr(trainer_base, "TRAINER_REGISTRY", {})[MODE] = _trainer  # a verl without one must still import


wrapt.register_post_import_hook(_register, "verl.trainer.ppo.v1.trainer_base")
