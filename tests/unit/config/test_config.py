import json

import pytest

from rollout_service import ConfigError
from rollout_service.config.loading import load_config
from rollout_service.config.schema import Config
from rollout_service.preflight import preflight

MINIMAL = "model: m\nprompts:\n  - path: p.jsonl\nrewards:\n  - function: math\n"


@pytest.fixture
def load(tmp_path):
    def load(text=MINIMAL, *overrides, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "config.yaml", overrides)

    return load


def test_overrides_are_yaml_and_reach_into_lists(load):
    config = load(
        MINIMAL, "batch.groups=4", "batch.max_staleness=null", "filters=[nonzero_std]", "rewards.0.weight=1e-2"
    )
    assert (config.batch.groups, config.batch.max_staleness, config.rewards[0].weight) == (4, None, 0.01)
    assert config.filters[0].function == "nonzero_std"


def test_an_override_reaches_into_any_section_that_was_written_as_one_word(load):
    config = load(MINIMAL, "wandb=ours", "wandb.name=first", "prompts.0.rewards=[math]", "prompts.0.rewards.0.weight=2")
    assert (config.wandb.project, config.wandb.name) == ("ours", "first")
    assert [(reward.function, reward.weight) for reward in config.rewards] == [("math", 2)]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batch.gruops=4", r"batch.gruops: unknown key. Did you mean batch.groups\?"),
        ("temperature=0.5", r"Did you mean sampling.temperature\?"),
        ("prompts.0.promt_field=q", r"Did you mean prompts.0.prompt_field\?"),
        ("batch.groups=0", "batch.groups: Input should be greater than or equal to 1, but it is 0"),
        ("batch.groups=true", "batch.groups: expected a number, not true"),
        ("sampling.temperature=nan", "sampling.temperature: .*finite"),
        ("engine.kind=tgi", "engine.kind: expected transformers, sglang"),
        ("engine.urls=[http://127.0.0.1:1]", "set engine.kind to sglang"),
        ("engine={kind: sglang, args: {api-key: hush}}", "^engine: the service sets api_key itself[^h]*$"),
        ("engine={kind: sglang, urls: ['http://me:hush@127.0.0.1']}", "must not hold a key"),
        ("engine=3", "^engine: expected a section with keys such as kind, replicas"),
        ("engine.kind=[sglang]", "^engine.kind: Input should be a valid string"),
        ("engine={kind: sglang, replica: 2}", r"^engine.replica: unknown key. Did you mean engine.replicas\?"),
        ("engine={kind: 'my.py:Policy', replicas: 0}", "^engine.replicas: Input should be greater"),
        (
            "engine={kind: sglang_diffusion, dtype: float16}",
            "dtype is not for this kind: .* to transformers or sglang or vllm.$",
        ),
        ("engine={kind: sglang, observe_only: true}", "observe_only is for attached servers"),
        ("engine.gpus_per_replica=2", "above 1 needs kind sglang"),
        ("engine={kind: sglang, gpus_per_replica: 1.5}", "must be a whole number"),
        ("engine={kind: sglnag, own_key: 1}", "^engine.kind: expected"),
        ("sampling.args.steps=2", "is for engine.kind sglang_diffusion or your own class"),
        ("replicas=2", r"Did you mean engine.replicas\?"),
        ("engine={kind: tgi, lora: {max_rank: 8}}", "^engine.kind: expected"),
        ("engine={kind: sglang.diffusion, lora: {max_rank: 8}}", "^engine.kind: expected"),
        ("engine={kind: 'tgi:', lora: {max_rank: 8}}", "^engine.kind: expected"),
        ("engine={kind: tgi.v1, lora: {max_rank: 8}}", "^engine: kind 'tgi:v1' is read as a class of your own"),
        ("prompts.0.encoding=ansi-1", "^prompts.0.encoding: there is no encoding 'ansi-1'"),
        ("prompts.0.encoding=hex", "there is no encoding 'hex'"),
        ("prompts=[{task: arithmetic, encoding: cp1252}]", "encoding is for a path"),
        ("batch=3", "batch: expected a section"),
        ("prompts.5.path=x", "not a position in a list of 1"),
        ("rewards=[math, math]", "two entries are called 'math'"),
        ("batch.groups", "Write key=value"),
        ("seed=[", "not valid YAML"),
    ],
)
def test_a_bad_setting_gets_one_message_with_its_path(load, override, message):
    with pytest.raises(ConfigError, match=message) as raised:
        load(MINIMAL, override)
    assert "\n" not in str(raised.value)
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("evaluations.0.max_new_tokens", "Did you mean evaluations.0.sampling.max_new_tokens?"),
        ("evaluations.0.max_new_token", "Did you mean evaluations.0.sampling.max_new_tokens?"),
        ("prompts.0.max_completion_tokens", "Did you mean prompts.0.sampling.max_new_tokens?"),
        ("agent.0.max_new_tokens", "Did you mean sampling.max_new_tokens?"),
        ("sampling.max_tokens", "Did you mean sampling.max_new_tokens?"),
        ("max_tokens", "Did you mean sampling.max_new_tokens?"),
        ("sampling.max_prompt_length", "Did you mean prompts.0.max_tokens?"),
        (
            "prompts.0.max_length",
            "Did you mean prompts.0.sampling.max_new_tokens, or prompts.0.max_tokens, which skips",
        ),
        ("prompts.0.temperature", "Did you mean prompts.0.sampling.temperature?"),
        ("evaluations.0.top_p", "Did you mean evaluations.0.sampling.top_p?"),
        ("evaluations.0.group_size", "Did you mean evaluations.0.samples?"),
        ("prompts.0.samples", "Did you mean batch.group_size?"),
        ("system_prompt", "Did you mean prompts.0.system_prompt?"),
        ("engine.seed", "Did you mean seed?"),
        ("engine.port", "The keys here are kind,"),
        ("sampling.min_new_tokens", "The keys here are temperature,"),
        ("rewards.0.model", "The function's own go in rewards.0.args."),
        ("rewards.0.wieght", "Did you mean rewards.0.weight?"),
    ],
)
def test_a_misplaced_key_is_sent_to_one_with_its_meaning(load, key, advice):
    with pytest.raises(ConfigError) as raised:
        load(MINIMAL, f"{key}=1")
    assert advice in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_configs_as_windows_saves_them(load, encoding):
    assert load(MINIMAL.replace("\n", "\r\n"), encoding=encoding) == load()


def test_json_with_tabs_and_empty_sections(load):
    settings = {"model": "m", "prompts": "p.jsonl", "rewards": "math", "filters": None, "batch": None}
    assert load(json.dumps(settings, indent="\t")).model_dump() == load().model_dump()


def test_text_stays_as_typed(load):
    assert load(MINIMAL, "prompts.0.system_prompt=End with #### N").prompts[0].system_prompt == "End with #### N"
    assert load(json.dumps({"model": "😀", "prompts": "p.txt", "rewards": "math"})).model == "😀"
    assert load(MINIMAL + "sampling: {stop: [007, no, 1:30]}").sampling.stop == ["007", "no", "1:30"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "model: other\n", "line 6: .*'model' appears twice"),
        ("model: m\nbatch:\n\tgroups: 2\n", "line 3: .*spaces, not tabs"),
        ("", "expected settings"),
        ("a: &a [*a]", "more than 100,000 values"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "at most 1 MiB"),
    ],
    ids=["twice", "tabs", "empty", "endless", "deep", "large"],
)
def test_broken_files(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


def test_inputs_are_also_found_beside_the_config(load, tmp_path):
    (tmp_path / "p.jsonl").touch()
    assert load().prompts[0].path == tmp_path / "p.jsonl"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sampling.temperature=0", "filters=[nonzero_std]"], "would reject every group"),
        (["filters=[{function: pass_rate, args: {low: 0.3, high: 0.35}}]"], "no group of 8"),
        (["filters=[{function: pass_rate, args: {low: lots}}]"], "filters.0: args.low"),
        (["filters=[{function: nonzero_std, args: {score: maths}}]"], "the scores are math"),
        (["evaluations=[{path: t.txt, pass_score: maths}]"], "evaluations.0.pass_score: .*'maths', only math"),
        (["filters=[nonzero_sdt]"], "Did you mean nonzero_std"),
        (["rewards=[regex]"], "rewards.0: .*missing a required argument: 'pattern'"),
        (["rewards=[{function: regex, args: {pattern: '('}}]"], "args.pattern"),
        (["model=/no/such/folder"], "there is no folder"),
    ],
)
def test_hopeless_settings_are_refused_at_the_start(load, tmp_path, overrides, message):
    with pytest.raises(ConfigError, match=message):
        preflight(load(MINIMAL, *overrides), tmp_path)


@pytest.mark.parametrize("kind", ["transformers", "sglang", "sglang_diffusion", "my.module:Policy"])
def test_every_kind_takes_every_key_at_its_default_and_survives_json(load, kind):
    defaults = json.dumps(load().engine.model_dump() | {"kind": kind})
    config = load(MINIMAL, f"engine={defaults}")
    assert (config.engine.kind, config.engine.makes_tokens) == (kind, kind in ("transformers", "sglang"))
    assert Config.model_validate_json(config.model_dump_json()) == config
