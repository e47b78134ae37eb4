"""verl's trainer, with the service in the place of its data loader, engines, rewards and replay buffer.

verl counts its steps from 1. Its step N trains on the service's batch N - 1, and gives the weights of version N.
"""

import functools
import logging
import math
import os
from typing import Self

import numpy as np
import ray
import transfer_queue as tq
from omegaconf import DictConfig, OmegaConf, open_dict
from tensordict import TensorDict
from verl.trainer.ppo.padding_utils import SYNTHETIC_PADDING_SEQ_LEN
from verl.trainer.ppo.reward import get_custom_reward_fn
from verl.trainer.ppo.utils import Role, need_critic
from verl.trainer.ppo.v1 import PPOTrainer
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.debug import marked_timer
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry

from rollout_service.client.sync import connect
from rollout_service.client.tensors import BatchSequence
from rollout_service.errors import ConfigError, InvalidRequest, RolloutError, WeightsRefused
from rollout_service.records import EVALUATION_COUNTS, Metrics
from rollout_service.trainers.verl import fit, run_folder
from rollout_service.trainers.verl.gap import logprob_gaps
from rollout_service.trainers.verl.host import LaunchedService
from rollout_service.trainers.verl.options import SECTION, options_in
from rollout_service.trainers.verl.rows import RowFormat, jagged, rows_of
from rollout_service.trainers.verl.updates import WeightUpdates
from rollout_service.trainers.verl.whole_samples import Meta, estimate_by_sample, in_mini_batches
from rollout_service.trainers.verl.worker import MINI_BATCH_ROWS, SendingWorker

_TOKEN_LIMITS = (
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu",
    "actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu",
    "actor_rollout_ref.ref.log_prob_max_token_len_per_gpu",
    "critic.ppo_max_token_len_per_gpu",
)
_MICRO_BATCH_SIZES = (
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu",
    "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu",
)
# The number of GPUs that share a sequence, under each strategy's name for it.
_SEQUENCE_PARALLEL = (
    "actor_rollout_ref.actor.ulysses_sequence_parallel_size",
    "actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size",
    "actor_rollout_ref.actor.megatron.context_parallel_size",
    "actor_rollout_ref.actor.veomni.ulysses_parallel_size",
)
_log = logging.getLogger(__name__)


class Absent:
    """Stands in for verl's agent loops and its data loader. The service keeps the position in the prompts."""

    @classmethod
    def create(cls, **_: object) -> Self:
        return cls()

    def state_dict(self) -> dict[str, object]:
        return {}

    def load_state_dict(self, state: object) -> None:
        pass


class ServiceTrainer(PPOTrainer):  # type: ignore[misc]
    """The trainer of `trainer.v1.trainer_mode=rollout_service`. It reaches the service before it loads any model."""

    _enable_hybrid_replicas = False
    global_steps: int

    def __init__(self, config: DictConfig) -> None:
        self._options = options_in(config)
        fit.refuse_unsupported(config)
        self._launched: LaunchedService | None = None
        self._way_out = ""  # advice, if the launched service's stored run does not fit the checkpoint
        url = self._options.url or self._launch(config)
        self._rollouts = connect(url)
        self._updates = WeightUpdates(url, lambda: self.actor_rollout_wg)
        self._status = self._rollouts.status()
        fit.refuse_misfit(config, self._status, has_critic=need_critic(config))
        if self._options.url and (unused := fit.left_to_the_service(config)):
            _log.warning("The running service has its own settings in place of %s.", ", ".join(unused))
        self._members: dict[str, BatchSequence] = {}  # of the present batch, by key
        self._for_workers: dict[str, int] = {}  # what the present batch adds to `extra_info`
        self._take_over(config)
        super().__init__(config)
        self.trainer_mode = "sync"  # or verl would keep the last batch in its checkpoints, and load it on a resume
        self.use_teacher_policy = False

    def _launch(self, config: DictConfig) -> str:
        get_custom_reward_fn(config)  # so that a function which cannot be imported is refused now
        trainer = config.trainer
        checkpoint = trainer.resume_from_path if trainer.resume_mode == "resume_path" else None
        if trainer.resume_mode == "auto":
            checkpoint = find_latest_ckpt_path(os.path.abspath(trainer.default_local_dir))
        self._run = run_folder.run_to_launch(config, checkpoint, has_own_folder="run_dir" in self._options.settings)
        if checkpoint and run_folder.folder_of(config, self._run).exists():
            self._way_out = f" To begin a new run at this checkpoint, delete {run_folder.pointer_in(checkpoint)}."
        run = {"run_dir": str(run_folder.folder_of(config, self._run)), "start_step": self._run.start_step}
        try:
            self._launched = LaunchedService(config, self._options, run)
        except ConfigError as error:
            raise ConfigError(f"{error}{self._way_out}") from None
        _log.warning("The rollout service's status page: %s", self._launched.link)
        return self._launched.link

    def _take_over(self, config: DictConfig) -> None:
        """Changes verl's config so that it starts no engines, agents or rewards, and corrects for stale tokens."""
        RolloutReplicaRegistry.register(SECTION, lambda: RolloutReplica)  # or verl would import an engine
        with open_dict(config):
            rollout = config.actor_rollout_ref.rollout
            rollout.name = SECTION
            rollout.nnodes = 1  # which verl asserts, even for no replicas
            rollout.agent.agent_loop_manager_class = f"{__name__}.{Absent.__name__}"
            config.reward.num_workers = 0
            if self._options.url:  # verl gives its config to its loggers, and a link has a token
                config[SECTION].url = self._options.url.partition("#")[0]
            correction = config.algorithm.rollout_correction
            if self._status.max_staleness != 0 and not (correction.rollout_is or correction.bypass_mode):
                correction.rollout_is = "token"

    # Setting up

    def _build_replay_buffer(self) -> Self:
        return self  # verl calls its `sample`

    def _init_tokenizer(self) -> None:
        model = omega_conf_to_dataclass(self.config.actor_rollout_ref.model)
        self.tokenizer = model.tokenizer
        self.processor = model.processor
        rope = getattr(model.hf_config.get_text_config(), "rope_parameters", None) or {}
        self._row_format = RowFormat(
            mrope="mrope_section" in rope,
            teacher=next(iter(self._status.teachers), None),
            answers=bool(self.config.trainer.rollout_data_dir),
        )

    def _init_dataloader(self) -> None:
        config = self.config
        self.train_dataloader = Absent()
        self.steps_per_epoch = max(self._status.prompts // self._status.batch_groups, 1)
        steps = config.trainer.total_training_steps or self.steps_per_epoch * config.trainer.total_epochs
        self.total_training_steps = steps
        config.actor_rollout_ref.actor.optim.total_training_steps = steps
        config.critic.optim.total_training_steps = steps

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        for role in self.role_worker_mapping.keys() & {Role.Actor, Role.RefPolicy}:
            self.role_worker_mapping[role] = ray.remote(SendingWorker)
        if pool := self.mapping.pop(Role.TeacherModel, None):
            del self.resource_pool_manager.resource_pool_spec[pool]

    def on_init_end(self) -> None:
        if self.config.distillation.enabled:
            self.distillation_config = omega_conf_to_dataclass(self.config.distillation)
        self._saved_step = self._trained_step = self.global_steps
        model = self.config.actor_rollout_ref.model
        has_trained = self.global_steps or self._status.next_step or self._status.version
        starts_with_an_adapter = model.lora_adapter_path or model.lora.adapter_path
        try:
            self._updates.begin(self.global_steps, rewind=bool(has_trained or starts_with_an_adapter))
        except WeightsRefused as error:
            raise ConfigError(
                f"The service does not take the weights that verl starts from. Is {model.path} its model, with "
                f"engine.lora if verl trains an adapter? {error}"
            ) from None
        except InvalidRequest as error:  # the run has not reached this step
            raise ConfigError(f"{error}{self._way_out}") from None

    def fit(self, agent_loop_manager: Absent) -> None:
        try:
            super().fit(agent_loop_manager)
        except WeightsRefused:  # they may have diverged, and a save could push out the last good checkpoint
            raise
        except RolloutError:
            if self.config.trainer.save_freq > 0 and self._trained_step > self._saved_step:
                self.global_steps = self._trained_step
                self._save_checkpoint()
            raise
        finally:
            self._rollouts.close()
            if self._launched:
                self._launched.close()

    # One step

    def prepare_step(self) -> Metrics:
        return {}

    def _step_once(self, metrics: Metrics, timing_raw: dict[str, float], sample_batch_size: int) -> Meta:
        step = self.global_steps - 1
        with marked_timer("gen", timing_raw):
            self._batch = self._updates.with_weights(step, lambda: self._rollouts.batch(step))
        metrics |= {f"service/{name}": value for name, value in self._batch.metrics.items()}
        if not self._batch.loss_tokens:  # `mask_truncated` has left nothing to train on, and verl would stop
            return tq.kv_put("nothing", "train", tag={"is_padding": True})  # verl must have a key to clear
        return super()._step_once(metrics, timing_raw, sample_batch_size)

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[Meta, Metrics]:
        rows = rows_of(self._batch, self._row_format)
        tq.kv_batch_put(rows.keys, partition_id, fields=rows.fields, tags=rows.tags)
        self._members = dict(zip(rows.keys, rows.members, strict=True))
        self._for_workers = self._room_for(max(member.tokens for member in rows.members))
        meta = tq.KVBatchMeta(rows.keys, rows.tags, partition_id, extra_info=dict(self._for_workers))
        return meta, {}

    def on_sample_end(self) -> None:
        pass

    def _room_for(self, tokens: int) -> dict[str, int]:
        """Raises the limit on a micro-batch for one step, if a sequence exceeds it. verl would stop."""
        needed = math.ceil(max(tokens, SYNTHETIC_PADDING_SEQ_LEN) / max(self._selected(_SEQUENCE_PARALLEL)))
        return {"max_token_len_per_gpu": needed} if needed > min(self._selected(_TOKEN_LIMITS)) else {}

    def _selected(self, keys: tuple[str, ...]) -> list[int]:
        return [value for key in keys if (value := OmegaConf.select(self.config, key))]

    @property
    def _has_several_sequences(self) -> bool:
        return any(member.sequence_index for member in self._members.values())

    def _balance_batch(self, batch: Meta, metrics: Metrics, **options: object) -> Meta:
        if not self._has_several_sequences:
            return super()._balance_batch(batch, metrics, **options)
        actor = self.config.actor_rollout_ref.actor
        batch, rows = in_mini_batches(
            batch,
            groups=actor.ppo_mini_batch_size,
            ranks=max(self.actor_rollout_wg._query_dispatch_info("actor")) + 1,  # noqa: SLF001
            unit=1 if actor.use_dynamic_bsz else math.lcm(*self._selected(_MICRO_BATCH_SIZES)),
            filler_token=self.tokenizer.eos_token_id,
        )
        self._for_workers[MINI_BATCH_ROWS] = rows
        return batch

    def _compute_old_log_prob(self, batch: Meta, metrics: Metrics) -> Meta:
        super()._compute_old_log_prob(batch, metrics)  # what it returns has lost `extra_info`
        if not self.config.algorithm.rollout_correction.bypass_mode:
            metrics |= logprob_gaps(batch.partition_id, self._members)
        return batch

    def _compute_advantage(self, batch: Meta, metrics: Metrics) -> Meta:
        if self._has_several_sequences:
            metrics |= estimate_by_sample(batch, self.config.algorithm, getattr(self, "kl_ctrl_in_reward", None))
        else:
            super()._compute_advantage(batch, metrics)
        if fit.takes_our_advantages(self._status):
            ours = jagged([each.advantages * each.sequence.loss_mask for each in self._members.values()], np.float32)
            fields = TensorDict({"advantages": ours, "returns": ours}, batch_size=[len(self._members)])
            tq.kv_batch_put(list(self._members), batch.partition_id, fields=fields)
        return tq.KVBatchMeta(batch.keys, batch.tags, batch.partition_id, extra_info=dict(self._for_workers))

    def _compute_metrics(self, batch: Meta, *args: object, **options: object) -> None:
        if self._batch.loss_tokens:
            super()._compute_metrics(batch, *args, **options)

    def _log_rollout_data(self, batch: Meta, *args: object) -> None:
        if self._batch.loss_tokens:
            super()._log_rollout_data(batch, *args)

    def _save_checkpoint(self) -> None:
        if self._launched:  # first, since verl's last write makes the checkpoint count
            run_folder.save_pointer(self.config, self._run, self.global_steps)
        super()._save_checkpoint()
        self._saved_step = self.global_steps

    def on_step_end(self) -> None:
        self._trained_step = self.global_steps
        with marked_timer("update_weights", self.timing_raw):
            self._updates.send(self.global_steps)

    def _validate(self) -> Metrics:
        metrics: Metrics = {}
        for name in self._status.evaluation_sets:
            result = self._updates.with_weights(self.global_steps, functools.partial(self._rollouts.evaluate, name))
            metrics[f"val-core/{name}/reward/mean@{len(result.rewards[0])}"] = result.mean_reward
            metrics |= {f"val-aux/{name}/pass@{k}": rate for k, rate in result.pass_at_k.items()}
            metrics |= {f"val-aux/{name}/{count}": getattr(result, count) for count in EVALUATION_COUNTS}
        return metrics
