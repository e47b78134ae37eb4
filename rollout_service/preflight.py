"""All that can be checked before an engine starts: the model's files, users' functions and the prompts."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from rollout_service.config.schema import Config
from rollout_service.core.filters import NEED_VARIANCE
from rollout_service.environments.pool import Environments
from rollout_service.errors import ConfigError
from rollout_service.model.files import ModelFiles, inspect_model
from rollout_service.prompts.table import Table, load_table
from rollout_service.rewards.jobs import FilterJob, RewardJob
from rollout_service.usercode.calls import Traits
from rollout_service.usercode.pool import ProcessPool


@dataclass(frozen=True)
class Inputs:
    model: ModelFiles
    tables: dict[str | None, Table]  # the evaluations by name, and the training prompts under None
    whole_groups: bool  # whether a reward scores a group at once


def preflight(config: Config, scratch: Path) -> Inputs:
    _refuse_hopeless(config)
    rewards, environment = asyncio.run(_try_functions(config))
    model = inspect_model(config.model, config.engine.makes_tokens)
    if outside := [token for token in config.sampling.stop_token_ids if token >= (model.vocabulary or 2**31)]:
        raise ConfigError(f"sampling.stop_token_ids: {outside[0]} is outside the vocabulary of {model.vocabulary}.")

    def needs_answer(source: str) -> bool:
        pairs = zip(config.rewards, rewards, strict=True)
        return environment.needs_answer or any(
            traits.needs_answer and entry.applies_to(source) for entry, traits in pairs
        )

    tables: dict[str | None, Table] = {None: load_table(config.prompts, needs_answer, scratch)}
    tables |= {entry.label: load_table([entry], needs_answer, scratch) for entry in config.evaluations}
    return Inputs(model, tables, any(traits.whole_group for traits in rewards))


async def _try_functions(config: Config) -> tuple[list[Traits], Traits]:
    """Returns the rewards' traits, and the environment's. Users' code is imported only in a sandbox."""
    rewards = [
        RewardJob(config, index).traits if entry.built_in else await _traits_in(ProcessPool(config, index))
        for index, entry in enumerate(config.rewards)
    ]
    if all(entry.built_in for entry in config.filters):
        FilterJob(config)
    else:
        await _traits_in(ProcessPool(config, None))
    return rewards, await _traits_in(Environments(config)) if config.environment else Traits()


async def _traits_in(pool: ProcessPool | Environments) -> Traits:
    try:
        await pool.start()
        return pool.traits
    finally:
        pool.close()


def _refuse_hopeless(config: Config) -> None:
    size = config.batch.group_size
    greedy = config.sampling.temperature == 0 and not config.environment
    if not config.environment and not any(entry.weight for entry in config.rewards):
        raise ConfigError("rewards: every weight is 0, so every reward would be 0.")
    for index, entry in enumerate(config.filters):
        tests_spread = entry.function in NEED_VARIANCE and (entry.function, config.advantage) != (
            "zero_advantage",
            "none",
        )
        if tests_spread and greedy and size > 1:
            raise ConfigError(
                f"filters.{index}: at sampling.temperature 0 the samples of a group are all the same, so "
                f"{entry.function} would reject every group. Raise the temperature, or remove the filter."
            )
        low = entry.args.get("low", 0)
        high = entry.args.get("high", 1)
        if entry.function == "pass_rate" and isinstance(low, int | float) and isinstance(high, int | float):
            rates = [0, 1] if greedy else [passed / size for passed in range(size + 1)]
            if not any(low <= rate <= high for rate in rates):
                raise ConfigError(
                    f"filters.{index}: no group of {size} at this temperature can have a pass rate from {low} to "
                    f"{high}. Widen the band, or raise batch.group_size."
                )
        names = [reward.label for reward in config.rewards]
        all_known = entry.built_in and not config.environment
        all_known = all_known and all(reward.built_in and reward.function != "remote" for reward in config.rewards)
        if all_known and entry.args.get("score") not in (None, *names):
            raise ConfigError(f"filters.{index}.args.score: the scores are {', '.join(names)}.")
