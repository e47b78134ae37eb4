"""A set's own sampling and rewards, the advantage, routed experts and teachers, as settings."""

import json

import pytest

from rollout_service import ConfigError
from rollout_service.config.loading import load_config
from rollout_service.config.schema import Config
from rollout_service.journal.identity import check_same_run, identity_of
from rollout_service.model.files import ModelFiles
from rollout_service.preflight import preflight
from tests.support import tiny
from tests.support.routing_engine import LAYOUT, as_moe
from tests.support.services import settings_in

BASE = {"model": "m", "prompts": ["a.txt", "b.txt"], "evaluations": ["test.txt"], "rewards": ["math"]}
BIG = "teachers={name: big, model: t}"


def load(*overrides):
    """Through JSON too, as users' processes get it."""
    config = load_config(BASE, overrides)
    again = Config.model_validate_json(config.model_dump_json())
    assert again == config
    return again


def test_a_set_has_the_runs_sampling_but_for_the_keys_that_it_gives():
    config = load(
        "sampling={temperature: 0.7, top_k: 50, stop: x, max_new_tokens: 100, routed_experts: true}",
        "engine.kind=sglang",
        "prompts.1.sampling={temperature: 1.0, top_k: null, max_new_tokens: 500}",
        "evaluations.0.sampling.top_p=0.9",
        "evaluations.0.temperature=0",
    )
    first, second = config.training_samplings
    assert first == config.sampling
    assert (second.temperature, second.top_k, second.stop, second.max_new_tokens) == (1, None, ["x"], 500)
    held_out = config.sampling_of(config.evaluations[0])
    assert (held_out.temperature, held_out.top_p, held_out.top_k, held_out.routed_experts) == (0, 0.9, 50, False)


def test_a_sets_own_rewards_replace_those_that_name_no_sets():
    config = load("rewards.1={function: regex, sets: b}", "prompts.1.rewards={function: math, weight: 2}")
    by_set = {name: [(r.label, r.weight) for r in config.rewards if r.applies_to(name)] for name in ("a", "b", "test")}
    assert by_set == {"a": [("math", 1)], "b": [("regex", 1), ("math", 2)], "test": [("math", 1)]}
    own = [f"{key}.rewards=regex" for key in ("prompts.0", "prompts.1", "evaluations.0")]
    assert [entry.label for entry in load(*own).rewards] == ["regex"] * 3


def test_a_teacher_has_the_policys_kind_and_interpreter_but_not_its_flags():
    config = load(BIG, "engine={kind: sglang, python: /p, replicas: 4, args: {tp_size: 2}, lora: {max_rank: 8}}")
    engine = config.teachers[0].engine_beside(config.engine)
    assert (engine.kind, engine.python, engine.replicas, engine.args, engine.lora) == ("sglang", "/p", 1, {}, None)
    assert load(BIG, "rewards=[]", "evaluations=[]").rewards == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["prompts.0.sampling.temprature=1"], r"Did you mean prompts.0.sampling.temperature\?"),
        (["prompts.0.sampling.top_p=2"], "prompts.0.sampling.top_p: Input should be less than or equal to 1"),
        (["prompts.1.sampling.top_k=1"], "prompts.1.sampling.top_k: 1 is greedy"),
        (["evaluations.0.temperature=0", "evaluations.0.sampling.temperature=1"], "either temperature or sampling"),
        (["evaluations.0.sampling.routed_experts=true"], "no trainer gets an evaluation's samples"),
        (["engine.kind=sglang", "prompts.0.sampling.routed_experts=true"], "turn it on for all, or for none"),
        (["sampling.routed_experts=true"], "is for engine.kind sglang"),
        (["prompts.0.rewards={function: math, sets: b}"], "prompts.0: its own rewards are for this set alone"),
        (["prompts.0.rewards=[math, math]"], "two entries are called 'math'"),
        (["prompts.0.rewards={function: math, model: x}"], "The function's own go in prompts.0.rewards.0.args"),
        (["evaluations.0.name=a", "evaluations.0.rewards=regex"], "Two sets are called 'a', but have other rewards"),
        (["advantage=normalised"], "advantage: expected normalized, mean, leave_one_out, none, or your own function"),
        (["teachers={name: big}"], "teachers.0: give model .* or urls"),
        (["teachers={name: a b, model: t}"], "teachers.0.name: String should match"),
        (["teachers={name: renormalized, model: t}"], "choose another name"),
        (["teachers=[{name: big, model: t}, {name: big, model: u}]"], "teachers: two entries are called 'big'"),
        ([BIG, "teachers.0.args={tp_size: 2}"], "teachers.0: args is not for this kind: remove it, or set kind to"),
        ([BIG, "teachers.0.url=http://a"], r"Did you mean teachers.0.urls\?"),
        ([BIG, "engine.kind=sglang_diffusion"], "teachers: they score tokens"),
        ([BIG, "rewards.0.name=big_kl"], "its score big_kl has the name of a reward"),
        ([BIG, "rewards=[]"], "none applies to the set 'test'"),
    ],
)
def test_what_cannot_work_is_refused_by_name(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load(*overrides)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ([BIG], r"teachers \(None to big\)"),
        (["engine.kind=sglang", "sampling.routed_experts=true"], r"sampling.routed_experts \(False to True\)"),
        (["prompts.1.sampling.temperature=0.5"], r"sampling.temperature \(1.0 to 1, 0.5\)"),
        (["advantage=mine.py:normalized"], r"advantage \(normalized to normalized\(\)\)"),
    ],
)
def test_a_stored_run_cannot_change_what_its_waiting_samples_have(change, message, tmp_path):
    model = ModelFiles(folder=None, vocabulary=None, context=None, fingerprint="m")
    now = identity_of(load(), model, "p", exporting=False)
    released = {key: value for key, value in now.items() if key not in ("teachers", "sampling.routed_experts")}
    check_same_run(released, now, tmp_path)
    with pytest.raises(ConfigError, match=message):
        check_same_run(released, identity_of(load(*change), model, "p", exporting=False), tmp_path)


@pytest.fixture
def check(tiny_model, tmp_path):
    def check(model=tiny_model, **changes):
        changes = {"rewards": ["exact_match"]} | changes
        return preflight(load_config(settings_in(tmp_path, model, **changes)), tmp_path)

    return check


def test_a_teacher_needs_each_of_the_policys_tokens_and_may_have_more(check, tmp_path):
    other = tiny.save_model(tmp_path / "other", 0)
    teachers = [{"name": "big", "model": str(other)}]
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]

    vocabulary["further"] = len(vocabulary)
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert check(teachers=teachers).teacher_models.keys() == {"big"}

    vocabulary["w7"], vocabulary["w8"] = vocabulary["w8"], vocabulary["w7"]
    (swapped := tiny.save_model(tmp_path / "swapped", 0)).joinpath("tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match=r"The teacher big: it has another vocabulary than the policy: 'w7' is \d+"):
        check(teachers=[{"name": "big", "model": str(swapped)}])


def test_a_run_that_no_teacher_or_filter_could_serve_is_refused(check, tiny_model, tmp_path):
    teachers = [{"name": "big", "model": str(tiny_model)}]
    with pytest.raises(ConfigError, match="the set 'train' has no reward, so nonzero_std would reject all"):
        check(teachers=teachers, rewards=[])
    short = tiny.save_model(tmp_path / "short", 0, context=8)
    with pytest.raises(ConfigError, match="its context of 8 cannot hold a response of 8 tokens"):
        check(teachers=[{"name": "big", "model": str(short)}])
    with pytest.raises(ConfigError, match=r"The engines need 1 GPUs and the teachers 1, but engine.gpus"):
        check(teachers=teachers, engine={"gpus": [3]})


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"sampling": {"temperature": 0}}, "at sampling.temperature 0 the samples of a group are all the same"),
        ({"rewards": "exactmatch"}, "^The rewards of own: "),
    ],
)
def test_a_set_that_could_never_be_trained_on_is_refused(check, tmp_path, own, message):
    path = str(tmp_path / "train.jsonl")
    with pytest.raises(ConfigError, match=message):
        check(prompts=[path, {"path": path, "name": "own", **own}])


def test_routed_experts_need_a_moe_model(check, tiny_model, tmp_path):
    settings = {"engine": {"kind": "sglang"}, "sampling": {"routed_experts": True}}
    assert check(as_moe(tiny_model, tmp_path / "moe"), **settings).experts == LAYOUT
    with pytest.raises(ConfigError, match="is for a MoE model"):
        check(**settings)
