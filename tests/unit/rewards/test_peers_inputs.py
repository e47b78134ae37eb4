"""The label and the prompt, from the file to a reward or a filter of each form, and each filter's own limits."""

import asyncio
import contextlib
import hashlib
import json
import textwrap
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec import Raw

from rollout_service import wire
from rollout_service.episodes.messages import Prompt, prompt_of
from rollout_service.model.files import inspect_model
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.prompts.table import load_table
from rollout_service.records import TokenSequence
from rollout_service.rewards.calls import RewardSample
from rollout_service.rewards.filter_chain import FilterChain, FilterJob
from rollout_service.rewards.job import RewardJob
from rollout_service.rewards.scorer import RewardSum, Scorer
from rollout_service.usercode.job import JobError
from rollout_service.usercode.process import CallFailed
from tests.support.samples import sample_with
from tests.support.world import config_of

FUNCTIONS = """
    import os, time
    from rollout_service import Verdict

    def ours(prompt, answer):
        return {"reward": 0, "label": repr(answer), "prompt": repr(prompt)}

    def trl(prompts, completions, label):
        return [{"reward": 0, "label": repr(label[0]), "prompt": repr(prompts[0]), "said": repr(completions[0])}]

    def verl(solution_str, ground_truth):
        return {"score": 0, "label": repr(ground_truth)}

    def slime(args, sample):
        return {"reward": 0, "label": repr(sample.label), "prompt": repr(sample.prompt)}

    def slime_filter(args, samples):
        return Verdict(False, repr(samples[0].label))

    def our_filter(group):
        return Verdict(False, repr(group.answer))

    def wants_messages(completions):
        return [len(each[0]["content"]) for each in completions]

    async def wants_text(args, sample):
        return len(sample.prompt + sample.response)

    def just_broken(prompt):
        return 1 / 0

    def hasty(group):
        return eval(group.metadata["hasty"])

    async def patient(group):
        return eval(group.metadata["patient"])
"""
LABELS = [1, 0, -(10**30), 2.0, 1e-7, True, "1", [1, 2.0], {"a": 1}]
QUESTION = [{"role": "user", "content": "w1"}]


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(textwrap.dedent(FUNCTIONS))
    return f"{tmp_path}/mine.py"


@pytest.fixture
def load(tmp_path, tiny_model):
    """Gives the config, and each row as a worker gets it."""

    def load(rows, source=None, **settings):
        (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
        config = config_of(prompts=[{"path": tmp_path / "p.jsonl"} | (source or {})], **settings)
        table = load_table(config.prompts, lambda _: False, tmp_path)
        prompts = PromptSet(table, inspect_model(str(tiny_model)), config.sampling)
        sent = [wire.encode(prompt_of(prompts, row, config)) for row in range(len(table))]
        return config, [wire.decode(each, Prompt) for each in sent]

    return load


def call_job(config, prompt):
    return RewardJob(config, 0)(wire.encode(prompt.reward_call([RewardSample("w2", "stop")])), prompt.row)


def stored_group(row):
    none = np.empty(0, np.int32)
    arrays = dict.fromkeys(("prompt_ids", "response_ids", "logprobs", "versions", "loss_mask"), none)
    sample = sample_with([TokenSequence(**arrays)], text="w2")
    return wire.encode(wire.StoredGroup(0, "p:1", "p", 0, row, [Raw(wire.encode_sample(sample))], [0]))


@pytest.mark.parametrize("form", ["trl", "verl", "slime"])
def test_peers_get_the_label_that_the_file_has(load, mine, form):
    config, prompts = load([{"prompt": "w1", "label": label} for label in LABELS], rewards=f"{mine}:{form}")
    assert [call_job(config, prompt)[0]["label"] for prompt in prompts] == list(map(repr, LABELS))


@pytest.mark.parametrize("label", [3, 0.5, Decimal("1.5")])
def test_a_nested_label_in_parquet_keeps_its_type(load, mine, tmp_path, label):
    rows = [{"prompt": "w1", "reward_model": {"ground_truth": label}}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "p.parquet")
    config, [prompt] = load([], {"path": tmp_path / "p.parquet"}, rewards=f"{mine}:verl")
    assert call_job(config, prompt)[0]["label"] == repr(label)


def test_our_own_form_and_the_stored_row_have_a_number_as_text(load, mine, tmp_path):
    config, [prompt] = load([{"prompt": "w1", "label": 2.0}], rewards=f"{mine}:ours")
    assert call_job(config, prompt)[0]["label"] == "'2'"
    assert prompt.row == b'{"prompt":"w1","answer":"2","metadata":{}}'
    fingerprint = load_table(config.prompts, lambda _: False, tmp_path).fingerprint
    assert fingerprint == hashlib.sha256(prompt.row).hexdigest()[:16]


def test_only_a_peers_filter_gets_the_number(load, mine):
    config, [prompt] = load([{"prompt": "w1", "label": 1}], filters=[f"{mine}:slime_filter", f"{mine}:our_filter"])
    reasons = [
        FilterJob(config, index)(wire.encode((prompt.answer_type, None)), stored_group(prompt.row)) for index in (0, 1)
    ]
    assert reasons == ["1", "'1'"]


@pytest.mark.parametrize("form", ["ours", "trl", "slime"])
@pytest.mark.parametrize("prompt_as", [None, "messages", "rendered"])
def test_prompt_as(load, mine, form, prompt_as):
    source = {"system_prompt": "w8", "template": "{prompt} w9", "assistant_prefix": "w7"}
    reward = {"function": f"{mine}:{form}", "prompt_as": prompt_as}
    config, prompts = load([{"prompt": each} for each in ("w1", QUESTION)], source, rewards=reward)
    question = {"role": "user", "content": "w1 w9"}
    expected = {
        None: ["w1 w9", [question]],
        "messages": [[{"role": "system", "content": "w8"}, question]] * 2,
        "rendered": ["<s> system w8 user w1 w9 assistant w7"] * 2,
    }[prompt_as]
    results = [call_job(config, prompt)[0] for prompt in prompts]
    assert [result["prompt"] for result in results] == list(map(repr, expected))
    if form == "trl":
        said = ["w2" if isinstance(each, str) else [{"role": "assistant", "content": "w2"}] for each in expected]
        assert [result["said"] for result in results] == list(map(repr, said))


def test_an_evaluation_has_its_own_system_prompt_though_a_set_has_its_name(load, mine, tmp_path, tiny_model):
    evaluation = {"path": tmp_path / "p.jsonl", "system_prompt": "w9"}
    reward = {"function": f"{mine}:ours", "prompt_as": "messages"}
    config, _ = load([{"prompt": "w1"}], {"system_prompt": "w8"}, rewards=reward, evaluations=evaluation)
    table = load_table(config.evaluations, lambda _: False, tmp_path)
    prompt = prompt_of(PromptSet(table, inspect_model(str(tiny_model)), config.sampling), 0, config)
    assert call_job(config, prompt)[0]["prompt"] == repr([{"role": "system", "content": "w9"}, *QUESTION])


async def test_both_reach_a_rewards_process(load, mine):
    config, [prompt] = load(
        [{"prompt": QUESTION, "label": 1}], rewards={"function": f"{mine}:slime", "prompt_as": "rendered"}
    )
    reward_sum = RewardSum()
    with contextlib.closing(Scorer(config)) as scorer:
        await scorer.start()
        await scorer.score(prompt.reward_call([RewardSample("w2", "stop")]), [reward_sum])
    assert reward_sum.notes == {"label": "1", "prompt": "'<s> user w1 assistant '"}


async def test_an_error_from_the_wrong_form_suggests_prompt_as(load, mine):
    config, [prompt] = load([{"prompt": "w1"}], rewards=f"{mine}:wants_messages")
    with pytest.raises(JobError, match=r"raised TypeError: .* set prompt_as: messages"):
        call_job(config, prompt)
    config, [prompt] = load([{"prompt": QUESTION}], rewards=f"{mine}:wants_text")
    with pytest.raises(JobError, match=r"raised TypeError: .* set prompt_as: rendered"):
        await call_job(config, prompt)
    config, [prompt] = load([{"prompt": QUESTION}], rewards=f"{mine}:just_broken")
    with pytest.raises(ZeroDivisionError):
        call_job(config, prompt)


async def test_each_filter_has_its_own_timeout_and_is_named_when_it_fails(mine):
    config = config_of(filters=[{"function": f"{mine}:hasty", "timeout_seconds": 0.5}, f"{mine}:patient"])

    async def outcome(hasty="True", patient="True"):
        row = json.dumps({"prompt": "w1", "answer": None, "metadata": {"hasty": hasty, "patient": patient}})
        try:
            return await chain.reason_against(stored_group(row.encode()), wire.AnswerType.UNCHANGED)
        except CallFailed as error:
            return str(error)

    with contextlib.closing(FilterChain(config)) as chain:
        await chain.start()
        assert await outcome() is None
        assert await outcome(hasty="False", patient="1 / 0") == "hasty"
        assert await outcome(patient="1 / 0") == "the filter patient raised ZeroDivisionError: division by zero"
        assert await outcome(hasty="3") == "the filter hasty returned 3, where a bool or a Verdict is expected"
        assert await asyncio.gather(outcome(patient="time.sleep(1) or False"), outcome(hasty="time.sleep(30)")) == [
            "patient",
            "the filter hasty did not return within 0.5 s",
        ]
