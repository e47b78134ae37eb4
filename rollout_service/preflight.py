"""All that can be checked before an engine starts: the model's files, users' functions and the prompts."""

import asyncio
import functools
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from rollout_service.actors import ray_environment
from rollout_service.config.functions import FunctionConfig, RewardConfig
from rollout_service.config.players import AgentConfig, EnvironmentConfig, PlayerConfig
from rollout_service.config.prompts import EvaluationConfig
from rollout_service.config.schema import Config
from rollout_service.config.teachers import TeacherConfig
from rollout_service.core.batching.filters import NEED_VARIANCE
from rollout_service.episodes.agents.command import AgentCommand, commands_of
from rollout_service.episodes.agents.function import Access
from rollout_service.episodes.agents.processes import agent_pool
from rollout_service.episodes.environments.player import confined_commands, try_confined_servers
from rollout_service.episodes.environments.process import environment_pool
from rollout_service.errors import ConfigError, printable
from rollout_service.history.loggers import check_loggers
from rollout_service.model.architecture import ExpertLayout, expert_layout
from rollout_service.model.files import NO_LIMIT, ModelFiles, inspect_model, read_config
from rollout_service.model.parsing import configured_parser
from rollout_service.model.tokenizer import difference_from, end_tokens_of
from rollout_service.prompts.table import Table, load_table
from rollout_service.prompts.values import BadRow
from rollout_service.rewards.calls import RewardTraits
from rollout_service.rewards.filter_chain import FilterJob, group_pool
from rollout_service.rewards.job import RewardJob, reward_pool
from rollout_service.sandbox.tasks import check_apart
from rollout_service.sandbox.workspaces import Sandboxes, needs_workspace
from rollout_service.usercode.job import PlayerTraits
from rollout_service.usercode.pool import ProcessPool
from rollout_service.usercode.variables import OUR_SECRETS, check_allowed, without_secrets

T = TypeVar("T")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """What a run is given, once it has been checked."""

    model: ModelFiles
    tables: dict[str | None, Table]  # the evaluations by name, and the training prompts under None
    whole_groups: bool  # whether a reward scores a group at once
    teacher_models: dict[str, ModelFiles]  # by name, of those that have a `model`
    experts: ExpertLayout | None  # if samples are to have routed experts


def preflight(config: Config, scratch: Path) -> Inputs:
    """Checks a run's inputs, and writes the prompts' tables into `scratch`. Raises `ConfigError`."""
    _refuse_hopeless(config)
    _check_gpus(config)
    check_loggers(config)
    if config.parser:
        configured_parser(config.parser)
    _check_secrets(config)
    rewards, players = asyncio.run(_try_functions(config))
    model = _served_model(config)
    _check_quantization(config, model)
    for source in [*config.prompts, *config.evaluations]:
        for token in config.sampling_of(source).stop_token_ids:
            if token >= (model.vocabulary or NO_LIMIT):
                raise ConfigError(f"sampling.stop_token_ids: {token} is outside the vocabulary of {model.vocabulary}.")
    experts = _experts_of(config, model) if config.routed_experts else None
    teacher_models = {each.name: _teacher_model(config, each, model) for each in config.teachers if each.model}

    def needs_answer(source: str) -> bool:
        entries: list[RewardConfig | PlayerConfig] = [*config.rewards, *config.players]
        traits: list[RewardTraits | PlayerTraits] = [*rewards, *players]
        return any(each.needs_answer and entry.applies_to(source) for entry, each in zip(entries, traits, strict=True))

    load = functools.partial(load_table, needs_answer=needs_answer, scratch=scratch, shows_images=bool(model.vision))
    tables: dict[str | None, Table] = {None: load(config.prompts)}
    for evaluation in config.evaluations:
        tables[evaluation.label] = load([evaluation])
    for player, traits in zip(config.players, players, strict=True):
        _check_workspaces(config, player, traits, tables.values())
    whole_groups = any(traits.whole_group for traits in rewards)
    return Inputs(model, tables, whole_groups=whole_groups, teacher_models=teacher_models, experts=experts)


def _check_secrets(config: Config) -> None:
    """Names the variables that agents and tools do not get, since one of them may need one."""
    for player in config.players:
        check_allowed(player.env)
        if withheld := sorted(os.environ.keys() - without_secrets(player.env).keys() - OUR_SECRETS):
            _log.warning(
                "These variables look secret, so the %s does not get them unless its `env` names them: %s.",
                player.section,
                printable(", ".join(withheld)),
            )


def _check_workspaces(
    config: Config, player: AgentConfig | EnvironmentConfig, traits: PlayerTraits, tables: Iterable[Table]
) -> None:
    """Tries the player's sandbox, and finds the folders and the command of each of its rows."""
    commands = commands_of(player) if isinstance(player, AgentConfig) else confined_commands(player)
    if not needs_workspace(player, commands, takes_workspace=traits.takes_workspace):
        return
    try:
        sandboxes = Sandboxes(config, player, commands)
    except ConfigError as error:
        raise ConfigError(f"{player.section}.{error}") from None
    command = AgentCommand(player) if isinstance(player, AgentConfig) and commands else None
    rows = [
        (table, row)
        for table in tables
        for row in range(len(table))
        if row not in table.blanks and player.applies_to(table.source_of(row).label)
    ]
    tasks = set()
    for table, row in rows:
        try:
            tasks.add(sandboxes.task_of(table.row(row), table.source_of(row)))
            if command:
                command.told_of(table.row(row), Access(url="", key="", seed=0))
        except BadRow as error:
            raise ConfigError(f"The prompt {table.name(row)}: {error}.") from None
    check_apart(tasks)
    if isinstance(player, EnvironmentConfig) and rows:
        table, row = rows[0]
        asyncio.run(try_confined_servers(config, player, table.row(row), table.source_of(row)))


def _experts_of(config: Config, model: ModelFiles) -> ExpertLayout:
    assert model.folder
    layout = expert_layout(read_config(Path(model.folder), config.engine.model_overrides))
    if not layout:
        raise ConfigError(
            f"sampling.routed_experts is for a MoE model, and the config.json of {config.model} names no "
            "num_experts_per_tok, or no number of experts."
        )
    return layout


def _teacher_model(config: Config, teacher: TeacherConfig, policy: ModelFiles) -> ModelFiles:
    assert teacher.model
    engine = teacher.engine_beside(config.engine)
    try:
        model = inspect_model(teacher.model, overrides=engine.model_overrides)
        assert model.folder
        assert policy.folder
        if difference := difference_from(policy.folder, model.folder):
            raise ConfigError(f"{difference}. A teacher scores the policy's token ids, so it needs the same.")
        _check_end_tokens(config, policy, model.folder)
        context = engine.context_length or model.context or NO_LIMIT
        if context <= config.max_new_tokens and not teacher.urls:
            raise ConfigError(f"its context of {context} cannot hold a response of {config.max_new_tokens} tokens.")
    except ConfigError as error:
        raise ConfigError(f"The teacher {teacher.name}: {error}") from None
    return model


def _check_end_tokens(config: Config, policy: ModelFiles, teacher_folder: str) -> None:
    """Refuses a teacher that would teach the policy to end with a token at which its engines go on."""
    assert policy.folder
    ends = end_tokens_of(policy.folder)
    for token, text in end_tokens_of(teacher_folder).items():
        stops = all(token in each.stop_token_ids or text in each.stop for each in config.training_samplings)
        if token not in ends and not stops and token < (policy.vocabulary or NO_LIMIT):
            raise ConfigError(
                f"it has another end token, {text!r}, at which the policy does not stop. A policy that learns from it "
                f"would never end a response. Add {token} to sampling.stop_token_ids."
            )


def _check_gpus(config: Config) -> None:
    """Checks that the GPU settings add up. The run checks that the GPUs exist, since `check` may be elsewhere."""
    engine = config.engine
    if idle := engine.idle_gpus:
        _log.warning(
            "With the sizes in engine.args, %d of each engine's %g GPUs will be idle.", idle, engine.gpus_wanted
        )
    if not engine.gpus:
        return
    if ray_environment.has_cluster():
        raise ConfigError(
            "engine.gpus is for one machine, but this run joins a Ray cluster, which chooses the GPUs. Remove it, and "
            "start each Ray node with CUDA_VISIBLE_DEVICES. Or set RAY_ADDRESS=local, outside a Ray job."
        )
    for_teachers = sum(teacher.engine_beside(engine).gpus_needed for teacher in config.teachers)
    idle = len(engine.gpus) - engine.gpus_needed - for_teachers
    if idle < 0 and not engine.gpus_wanted % 1:  # or teachers may fit into the shares that engines leave
        raise ConfigError(
            f"The engines need {engine.gpus_needed} GPUs and the teachers {for_teachers}, but engine.gpus, which both "
            f"take theirs from, names {len(engine.gpus)}."
        )
    if idle > 0:
        _log.warning(
            "%d of the %d GPUs in engine.gpus will be idle, with engine.replicas %d and gpus_per_replica %g.",
            idle,
            len(engine.gpus),
            engine.replicas,
            engine.gpus_wanted,
        )


def _served_model(config: Config) -> ModelFiles:
    """Describes the model as the engines serve it: with their context and quantization, and perhaps no images."""
    engine = config.engine
    model = inspect_model(config.model, engine.makes_tokens, engine.model_overrides)
    context = engine.context_length
    if context and context > (model.context or NO_LIMIT) and not engine.urls:
        _log.warning(
            "With engine.args, the context is %d, but the model's is %d. YaRN can extend it. %s",
            context,
            model.context,
            engine.advice.get("context", ""),
        )
    for each in [engine, *(teacher.engine_beside(engine) for teacher in config.teachers)]:
        if model.vision and not each.takes_images:
            model = replace(model, vision=None, why_no_images=f"an engine of the kind {each.kind} takes no images")
    quantization = engine.quantization or model.quantization
    return replace(model, context=context or model.context, quantization=quantization, attached=bool(engine.urls))


def _check_quantization(config: Config, model: ModelFiles) -> None:
    """Refuses a quantized engine that would have to load full weights, for which its parameters have no loader.

    A run that may only evaluate is left to start. Its first update is refused.
    """
    engine = config.engine
    if not model.quantization or engine.observe_only:  # whose updates are the trainer's own matter
        return
    cause = f"The engines' weights are quantized ({model.quantization})"
    if config.batch.max_staleness is not None and not engine.lora and not config.evaluations:
        raise ConfigError(
            f"{cause}, so they cannot be updated, and batch.max_staleness would wait for updates. To train the model, "
            "serve it unquantized or set engine.lora. To only generate, set batch.max_staleness to null. "
            "`run --batches` and `--out` do that themselves; for `check`, add batch.max_staleness=null."
        )
    if engine.release_loses_weights:
        advice = engine.advice.get("release", "")
        raise ConfigError(f"{cause}, so they cannot be loaded again after a release of memory. {advice}")


async def _try_functions(config: Config) -> tuple[list[RewardTraits], list[PlayerTraits]]:
    """Loads each function once. Built-ins are loaded here, and users' code only where it can be killed."""
    rewards = []
    for index, entry in enumerate(config.rewards):
        if entry.built_in:
            rewards.append(RewardJob(config, index).traits)
        else:
            rewards.append(await _try_pool(reward_pool(config, index), RewardTraits))
    for index, each in enumerate(config.filters):
        if each.built_in:
            FilterJob(config, index)
        else:
            await _try_pool(group_pool(config, index), object)
    if not config.advantage.built_in:
        await _try_pool(group_pool(config, None), object)
    pools = [environment_pool(config, index) for index in range(len(config.environment))]
    pools += map(agent_pool, config.agent)
    return rewards, [await _try_pool(pool, PlayerTraits) for pool in pools]


async def _try_pool(pool: ProcessPool, traits_type: type[T]) -> T:
    """Starts the pool and closes it again. Returns its job's traits."""
    try:
        await pool.start()
        return msgspec.convert(pool.traits, traits_type)
    finally:
        pool.close()


def _refuse_hopeless(config: Config) -> None:
    """Refuses settings under which every reward would be 0, or no group could pass the filters."""
    scored_otherwise = config.teachers or any(player.gives_a_score for player in config.players)
    if not scored_otherwise and not any(entry.weight for entry in config.rewards):
        raise ConfigError("rewards: every weight is 0, so every reward would be 0.")
    for index, entry in enumerate(config.filters):
        _check_variance_filter(config, index, entry)
        _check_pass_rate(config, index, entry)
        _check_score_name(config, index, entry)
    for index, evaluation in enumerate(config.evaluations):
        _check_pass_score(config, index, evaluation)


def _samples_are_identical(config: Config) -> bool:
    """Whether any set is sampled greedily, with no environment or agent that could make its samples differ."""
    return any(sampling.temperature == 0 for sampling in config.training_samplings) and not config.players


def _check_variance_filter(config: Config, index: int, entry: FunctionConfig) -> None:
    if entry.function == "zero_advantage" and (config.advantage.function == "none" or not config.advantage.built_in):
        return  # equal rewards may pass
    unrewarded = [each.label for each in config.prompts if not config.has_reward(each.label)]
    if entry.function in NEED_VARIANCE and unrewarded:
        raise ConfigError(
            f"filters.{index}: the set {unrewarded[0]!r} has no reward, so {entry.function} would reject all its "
            "groups. Remove the filter."
        )
    if entry.function in NEED_VARIANCE and _samples_are_identical(config) and config.batch.group_size > 1:
        raise ConfigError(
            f"filters.{index}: at sampling.temperature 0 the samples of a group are all the same, so "
            f"{entry.function} would reject every group of its set. Raise the temperature, or remove the filter."
        )


def _check_pass_rate(config: Config, index: int, entry: FunctionConfig) -> None:
    if entry.function != "pass_rate":
        return
    low = entry.args.get("low", 0)
    high = entry.args.get("high", 1)
    if not isinstance(low, int | float) or not isinstance(high, int | float):
        return  # refused when the filter is loaded
    size = config.batch.group_size
    possible_passes = (0, size) if _samples_are_identical(config) else range(size + 1)
    if not any(low <= passes / size <= high for passes in possible_passes):
        raise ConfigError(
            f"filters.{index}: no group of {size} at this temperature can have a pass rate from {low} to "
            f"{high}. Widen the band, or raise batch.group_size."
        )


def _check_score_name(config: Config, index: int, entry: FunctionConfig) -> None:
    names = _score_names(config.rewards)
    if not entry.built_in or config.players or names is None:
        return
    score = entry.args.get("score")
    if score is not None and score not in names:
        raise ConfigError(f"filters.{index}.args.score: the scores are {', '.join(names)}.")


def _check_pass_score(config: Config, index: int, evaluation: EvaluationConfig) -> None:
    names = _score_names([reward for reward in config.rewards if reward.applies_to(evaluation.label)])
    if evaluation.pass_score is None or config.player_of(evaluation.label) or names is None:
        return
    if evaluation.pass_score not in names:
        raise ConfigError(
            f"evaluations.{index}.pass_score: the set {evaluation.label!r} has no score {evaluation.pass_score!r}, "
            f"only {', '.join(names)}."
        )


def _score_names(rewards: list[RewardConfig]) -> list[str] | None:
    """Returns the names of these rewards' scores, or None if a reward may return further scores under any name."""
    if any(not reward.built_in or reward.function == "remote" for reward in rewards):
        return None
    return [reward.label for reward in rewards]
