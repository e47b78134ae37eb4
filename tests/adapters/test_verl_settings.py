"""What the verl adapter makes of verl's real default config, with no trainer."""

import importlib.metadata
import sys

import pytest
from msgspec.structs import replace
from omegaconf import OmegaConf

from rollout_service import ConfigError, Status
from rollout_service.config.loading import load_config
from rollout_service.trainers.verl import fit, plugin
from rollout_service.trainers.verl.host import spare_gpus
from rollout_service.trainers.verl.options import options_in
from rollout_service.trainers.verl.run_folder import folder_of, run_to_launch, save_pointer
from rollout_service.trainers.verl.settings import service_settings

A = "actor_rollout_ref"
R = f"{A}.rollout"
CONFIGS = importlib.metadata.distribution("verl").locate_file("verl/trainer/config")
DEFAULTS = OmegaConf.load(CONFIGS / "_generated_ppo_trainer.yaml")
# In the manner of the commands that teams run for DAPO.
DAPO = f"""
data.train_files=[/data/gsm8k/train.parquet,/data/math/train.parquet] data.val_files=/data/aime.parquet
data.train_batch_size=512 data.gen_batch_size=1536 data.max_prompt_length=2048 data.max_response_length=8192
data.filter_overlong_prompts=true data.truncation=left data.return_raw_chat=true data.seed=3
data.apply_chat_template_kwargs.enable_thinking=false {A}.model.path=Qwen/Qwen3-8B algorithm.adv_estimator=grpo
algorithm.filter_groups.enable=true algorithm.filter_groups.metric=acc algorithm.filter_groups.max_num_gen_batches=10
{R}.name=vllm {R}.n=16 {R}.temperature=0.9 {R}.gpu_memory_utilization=0.6 {R}.max_num_batched_tokens=10240
{R}.log_prob_micro_batch_size_per_gpu=8 {R}.load_format=safetensors {R}.val_kwargs.top_p=0.7 {R}.val_kwargs.n=32
{R}.val_kwargs.temperature=0.6 {R}.val_kwargs.do_sample=true {R}.engine_kwargs.vllm.swap_space=8
reward.reward_manager.name=dapo reward.reward_kwargs.max_resp_len=8192
reward.reward_kwargs.overlong_buffer_cfg.enable=true reward.reward_kwargs.overlong_buffer_cfg.len=4096
reward.reward_kwargs.overlong_buffer_cfg.penalty_factor=0.5 trainer.n_gpus_per_node=4
"""
STATUS = Status(
    **dict.fromkeys(["next_step", "version", "ready_batches"], 0),
    groups={},
    evaluations=[],
    batch_groups=512,
    group_size=16,
    max_staleness=1,
    temperature=0.9,
    top_p=1.0,
    top_k=None,
    max_new_tokens=8192,
    mixes_temperatures=False,
    advantage="normalized",
    has_agent=False,
    images=False,
    routed_experts=False,
    teachers=[],
    filters=["nonzero_std"],
    evaluation_sets=["aime"],
    prompts=5000,
)


def config_of(more=""):
    config = OmegaConf.merge(DEFAULTS, OmegaConf.from_dotlist([*DAPO.split(), *more.split()]))
    OmegaConf.resolve(config)
    return config


def translated(more="", gpus=4):
    config = config_of(more)
    fit.refuse_unsupported(config)
    return load_config(service_settings(config, options_in(config).settings, gpus))


def test_a_command_for_dapo_needs_no_second_config():
    config = translated()
    assert (config.model, config.seed, config.batch.groups, config.batch.group_size) == ("Qwen/Qwen3-8B", 3, 512, 16)
    assert [(each.label, each.max_tokens) for each in config.prompts] == [("gsm8k_train", 2048), ("math_train", 2048)]
    assert config.prompts[1].chat_template_args == {"enable_thinking": False}
    assert (config.temperature, config.max_new_tokens, config.sampling.top_k) == (0.9, 8192, None)
    [held_out] = config.evaluations
    sampling = config.sampling_of(held_out)
    assert (held_out.samples, sampling.temperature, sampling.top_p, sampling.max_new_tokens) == (32, 0.6, 0.7, 8192)
    engine = config.engine
    assert (engine.kind, engine.replicas, engine.gpus_per_replica, engine.dtype) == ("vllm", 2, 2, "bfloat16")
    assert engine.args == {"max_num_batched_tokens": 10240, "swap_space": 8}
    score, penalty = config.rewards
    assert (score.args["target"]["name"], score.args["target"]["python"]) == ("default_compute_score", sys.executable)
    assert (penalty.weight, penalty.args) == (0.5, {"max_tokens": 8192, "buffer_tokens": 4096})
    assert [(each.function, each.args) for each in config.filters] == [("nonzero_std", {"score": "acc"})]
    fit.refuse_misfit(config_of(), STATUS, has_critic=False)


@pytest.mark.parametrize("engine", ["megatron", "veomni", "torchtitan"])
def test_the_defaults_of_verls_other_engines_are_not_refused(engine):
    defaults = OmegaConf.load(CONFIGS / f"_generated_ppo_{engine}_trainer.yaml")
    config = OmegaConf.merge(defaults, OmegaConf.from_dotlist(DAPO.split()))
    OmegaConf.resolve(config)
    fit.refuse_unsupported(config)
    assert load_config(service_settings(config, {}, 4)) == translated()


def test_sglang_gets_its_own_names_and_a_teacher_gets_its_gpus():
    config = translated(
        f"{R}.name=sglang {R}.nnodes=1 {R}.max_model_len=12000 {R}.enforce_eager=true {A}.model.lora_rank=16 "
        "distillation.enabled=true distillation.nnodes=1 distillation.n_gpus_per_node=2 "
        "distillation.teacher_models.teacher_model.model_path=Qwen/Qwen3-32B",
        gpus=6,
    )
    assert config.engine.args == {"context_length": 12000, "disable_cuda_graph": True, "mem_fraction_static": 0.6}
    assert (config.engine.replicas, config.engine.lora.max_rank) == (2, 16)
    assert [(each.model, each.replicas, each.gpus_per_replica) for each in config.teachers] == [
        ("Qwen/Qwen3-32B", 1, 2)
    ]
    assert translated(f"{A}.model.lora_rank=16 {A}.model.lora.merge=true").engine.lora is None


def test_the_users_settings_are_laid_over_verls():
    own = "rollout_service.settings"
    config = translated(f"{own}.prompts.system_prompt=Think {own}.batch.max_staleness=3 {own}.engine.args.seed=1")
    assert [each.system_prompt for each in config.prompts] == ["Think"] * 2
    assert (config.batch.groups, config.batch.max_staleness, len(config.engine.args)) == (512, 3, 3)
    config = translated(f"{own}.prompts=[a.csv] {own}.rewards=[math]")
    assert ([each.label for each in config.prompts], [each.function for each in config.rewards]) == (["a"], ["math"])
    config = translated(f"{own}.agent.function=agent.py:run reward.reward_manager.name=naive")
    assert config.rewards == []
    settings = service_settings(config_of(), {"teachers": [{"name": "big", "model": "m", "gpus_per_replica": 2}]}, 4)
    assert settings["engine"]["replicas"] == 1
    assert translated("trainer.val_before_train=false").evaluations == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"{R}.multi_turn.enable=true", "Remove actor_rollout_ref.rollout.multi_turn.enable. Give the tools"),
        (f"{R}.agent.default_agent_loop=tool_agent", "settings.agent"),
        (f"{R}.ignore_eos=true", "Remove actor_rollout_ref.rollout.ignore_eos"),
        (f"{R}.quantization=fp8", "Remove actor_rollout_ref.rollout.quantization"),
        (f"{R}.repetition_penalty=1.1", "Remove actor_rollout_ref.rollout.repetition_penalty"),
        ("data.custom_cls.path=mine.py", "Remove data.custom_cls.path"),
        ("reward.reward_model.enable=true", "Remove reward.reward_model.enable"),
        ("custom_reward_function.path=mine.py", "Write reward.custom_reward_function"),
        ("trainer.v1.sampler.max_off_policy_threshold=2", "batch.max_staleness"),
        ("trainer.log_val_generations=10", "status page"),
        ("skip.rollout_tq.enable=true", "Remove skip.rollout_tq.enable"),
        ("algorithm.adv_estimator=remax", "remax"),
        ("distillation.enabled=true distillation.distillation_loss.loss_mode=forward_kl_topk", "no top-k"),
        ("reward.reward_manager.name=gdpo", "`naive` and `dapo`"),
        ("rollout_service.settings.engine.gpus=[4]", "verl's Ray chooses the GPUs"),
        ("distillation.enabled=true distillation.n_gpus_per_node=0", "distillation.nnodes=1"),
        ("data.train_max_samples=10", "works with one file"),
        (f"{R}.name=trtllm", "one of sglang, vllm, hf"),
        (f"{R}.tensor_model_parallel_size=3", "4 GPUs, and each takes 3"),
        (f"{A}.model.lora_adapter_path=adapter", "lora_rank"),
        ("rollout_service.max_staleness=0", "goes under `settings`"),
        ("rollout_service.url=host:1 rollout_service.python=python", "Remove one"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(override, message):
    with pytest.raises(ConfigError, match=message):
        translated(override)


@pytest.mark.parametrize(
    ("override", "status", "message"),
    [
        ("", {"batch_groups": 32}, "Set data.train_batch_size=32, or the service's batch.groups=512"),
        ("", {"max_new_tokens": 100}, "Set data.max_response_length=100"),
        (f"{R}.top_p=0.8", {}, "top_p=1, or the service's sampling.top_p=0.8"),
        (f"{R}.top_k=20", {"top_k": 50}, "top_k=50"),
        ("", {"mixes_temperatures": True}, "one temperature"),
        ("algorithm.adv_estimator=rloo", {"advantage": "mean"}, "chooses other advantages"),
        ("algorithm.norm_adv_by_std_in_grpo=false", {"advantage": "mine.py:f"}, "chooses other advantages"),
        ("", {"routed_experts": True}, "or neither"),
        (f"{A}.actor.strategy=megatron {A}.actor.megatron.router_replay.mode=R3", {}, "or neither"),
        ("", {"teachers": ["big"]}, "distillation.enabled=true"),
        ("", {"filters": []}, "filter_groups is on"),
        ("", {"evaluation_sets": []}, "val_before_train=false"),
        (f"{A}.actor.loss_agg_mode=seq-mean-token-mean", {"has_agent": True}, "loss_agg_mode=token-mean"),
        (f"{A}.actor.policy_loss.loss_mode=gspo", {"has_agent": True}, "loss_mode=vanilla"),
        ("critic.enable=true", {"has_agent": True}, "a critic"),
    ],
)
def test_a_misfit_is_refused_with_what_would_fit(override, status, message):
    config = config_of(override)
    with pytest.raises(ConfigError, match=message):
        fit.refuse_misfit(config, replace(STATUS, **status), has_critic=bool(config.critic.enable))


def test_what_the_trainer_does_not_use_may_be_the_services_choice():
    config = config_of(f"{A}.actor.policy_loss.loss_mode=gspo")
    fit.refuse_misfit(config, replace(STATUS, top_p=0.9, top_k=20), has_critic=True)
    assert {"data.train_files", "reward.reward_manager.name"} < set(fit.left_to_the_service(config))


@pytest.mark.parametrize(
    ("override", "nodes", "expected"),
    [
        ("", [8], 4),
        ("trainer.n_gpus_per_node=8 trainer.nnodes=2", [8, 0, 8, 8], 8),
        (f"{R}.nnodes=1 {R}.n_gpus_per_node=2", [8], 2),
        ("trainer.n_gpus_per_node=8", [8], "Lower trainer.n_gpus_per_node, for example to 4"),
        (f"{R}.nnodes=1 {R}.n_gpus_per_node=6", [8], "leaves 4 on a node"),
        (f"{R}.nnodes=2", [8, 8, 8], "give rollout_service.url"),
    ],
)
def test_the_engines_take_the_gpus_that_the_trainer_leaves(override, nodes, expected):
    if isinstance(expected, int):
        assert spare_gpus(config_of(override), {}, nodes) == expected
        return
    with pytest.raises(ConfigError, match=expected):
        spare_gpus(config_of(override), {}, nodes)


def test_a_resume_finds_its_own_run_and_no_other(tmp_path):
    config = config_of(f"trainer.default_local_dir={tmp_path}/first")
    first = run_to_launch(config, None, has_own_folder=False)
    folder_of(config, first).mkdir(parents=True)
    save_pointer(config, first, 20)
    checkpoint = f"{tmp_path}/first/global_step_20"
    assert (first.start_step, run_to_launch(config, checkpoint, has_own_folder=False)) == (0, first)
    assert run_to_launch(config, None, has_own_folder=False).name != first.name

    branch = config_of(f"trainer.default_local_dir={tmp_path}/second")
    assert run_to_launch(branch, checkpoint, has_own_folder=False).start_step == 20
    assert run_to_launch(branch, checkpoint, has_own_folder=True) == first
    config.trainer.val_only = True
    assert run_to_launch(config, checkpoint, has_own_folder=False).name != first.name
    config.trainer.val_only = False
    assert run_to_launch(config, f"{tmp_path}/plain_verl/global_step_7", has_own_folder=False).start_step == 7
    pointer = tmp_path / "first/global_step_20/rollout_service.json"
    assert pointer.read_text() == f'{{"name":"{first.name}","start_step":0}}'  # a stored format
    pointer.write_text("{")
    with pytest.raises(ConfigError, match="Cannot read"):
        run_to_launch(config, checkpoint, has_own_folder=False)


def test_another_version_of_verl_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.9.2")
    with pytest.raises(ConfigError, match=r"tested on verl 0.9.1, .* You have 0.9.2"):
        plugin._trainer(config_of())


async def test_a_reward_runs_in_another_interpreter_and_its_failures_are_named(group_scorer_of, tmp_path):
    (tmp_path / "theirs.py").write_text(
        "import os, numpy\n"
        "async def compute_score(data_source, solution_str, ground_truth, extra_info, bonus):\n"
        "    print('é', flush=True)\n"
        "    if solution_str == 'exit': os._exit(3)\n"
        "    return {'score': numpy.float32(bonus / len(solution_str)), 'pred': solution_str, 'raw': object()}\n"
    )
    settings = (
        f"reward.custom_reward_function.path={tmp_path}/theirs.py reward.custom_reward_function.reward_kwargs.bonus=2"
    )
    entry = service_settings(config_of(settings), {}, 4)["rewards"][0]
    score = await group_scorer_of(entry | {"processes": 1})
    [right] = await score(["中\n文\u2028"])
    assert (right.reward, right.notes) == (0.5, {"pred": "中\n文\u2028"})
    for completion, cause in {"": "ZeroDivisionError", "exit": "exited with code 3"}.items():
        with pytest.raises(Exception, match=cause):
            await score([completion])
    assert (await score(["a"]))[0].reward == 2
