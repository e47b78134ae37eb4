"""Miles's own training loop, router, SGLang engine and weight updates, with the adapter, on a CPU."""

import collections
import functools
import json
import statistics

import numpy as np
import pytest
import torch

from tests.miles.runs import MilesRun
from tests.support import tiny
from tests.support.docs import code_in
from tests.support.services import settings_in
from tests.support.vision_models import picture, save_vision_model
from tests.support.words import FIRST_WORD

CODE = """
from tests.episodes.toy_agents import ask

def parity(response_ids):
    return float(response_ids[0] % 2)

def low_words(response_ids):
    return float((response_ids < 512).mean())

def solve(prompt, seed):
    '''Starts one or three conversations, whose opening words name the sample and give its reward.'''
    reward = seed % 7
    opening = f"{prompt} w{seed % 1000} w{reward}"
    for branch in range(3 if seed % 3 else 1):
        history = [f"{opening} w{branch}"]
        history += [ask(*history, max_tokens=2 + 3 * branch), "w900"]
        if seed % 2:
            ask(*history, max_tokens=3)
    return float(reward)
"""
# An odd number of samples, each of an odd number of sequences, always leaves one of two ranks a row short.
SIZES = "--rollout-batch-size 5 --n-samples-per-prompt 7 --global-batch-size 35 --rollout-max-response-len 8"
PROMPT = slice(2, 4)  # after the start token and the role


def write_config(folder, model, **changes):
    """Leaves out what the trainer's flags give."""
    settings = settings_in(folder, model, code=CODE, filters=[], **changes)
    kept = {key: value for key, value in settings.items() if key not in ("model", "engine", "sampling", "http")}
    (folder / "config.yaml").write_text(json.dumps(kept))


class TestSynchronousLoop:
    """Sixteen steps at another temperature. The first start ends two steps after its checkpoint."""

    @pytest.fixture(scope="class")
    @classmethod
    def runs(cls, python, miles, tiny_model, tmp_path_factory):
        folder = tmp_path_factory.mktemp("miles")
        (folder / "test.jsonl").write_text("\n".join(json.dumps({"prompt": f"w{700 + row}"}) for row in range(32)))
        rewards = [{"function": f"{folder}/mine.py:low_words", "processes": 1}]
        write_config(folder, tiny_model, rewards=rewards, batch={"max_staleness": 0}, evaluations=["test.jsonl"])
        evaluation = code_in("miles.md", "Evaluate", "text")[0]
        flags = f"""--hf-checkpoint {tiny_model} {SIZES} --micro-batch-size 1 --actor-num-gpus-per-node 1 {evaluation}
            --rollout-temperature 0.7 --lr 1e-2 --num-rollout 16 --eval-interval 8
            --save {folder}/saved --load {folder}/saved --save-interval 4"""
        start = functools.partial(MilesRun, python, miles, folder, script="train.py")
        return start("first", flags=f"{flags} --debug-exit-after-rollout 6"), start("second", flags=flags)

    def test_its_logprobs_are_the_sampled_ones_in_every_step(self, runs):
        gaps = [run.largest_gap(step) for run in runs for step in run.steps]
        print(f"The largest gap is {max(gaps):.1e}")
        assert len(gaps) == 18
        assert max(gaps) < 1e-4

    def test_updates_reach_the_engine(self, runs):
        def distance_from_the_start(row):
            prompt, response = row.tokens.tensor_split([-len(row.trained)])
            return np.abs(tiny.recomputed(0, prompt, response, 0.7) - row.sampled_logprobs.numpy()).mean()

        before, after = (statistics.fmean(map(distance_from_the_start, runs[0].rows(step))) for step in (0, 1))
        print(f"The engine is {before:.1e} from the first weights, and {after:.2f} after one update")
        assert before < 1e-4
        assert after > 0.1

    def test_held_out_reward_rises(self, runs):
        rewards = [reward for run in runs for reward in run.logged("eval/test")]
        print("Held-out reward:", rewards)
        assert rewards[-1] > rewards[0] + 0.2
        assert set(runs[1].logged("eval/test/prompts")) == {32}

    def test_a_resume_repeats_the_prompts_since_the_checkpoint_and_no_others(self, runs):
        def prompts(run, steps):
            return sorted(row.tokens[PROMPT].tolist() for step in steps for row in run.rows(step))

        first, second = runs
        assert (first.steps, second.steps) == (list(range(6)), list(range(4, 16)))
        assert prompts(first, [4, 5]) == prompts(second, [4, 5])
        trained = collections.Counter(map(tuple, prompts(first, range(4)) + prompts(second, second.steps)))
        assert list(trained.values()) == [7] * 80


def gradient_norm_by_hand(rows):
    """The norm of GRPO's first gradient, if a sample's loss is the mean over the tokens of all its sequences."""
    groups = collections.defaultdict(lambda: collections.defaultdict(list))
    for row in rows:
        groups[tuple(row.tokens[PROMPT].tolist())][tuple(row.tokens[4:6].tolist())].append(row)
    assert [len(samples) for samples in groups.values()] == [7] * 5
    model = tiny.make_model(0)
    for samples in groups.values():
        rewards = torch.tensor([float(word - FIRST_WORD) for _, word in samples])
        for advantage, sequences in zip((rewards - rewards.mean()) / rewards.std(), samples.values(), strict=True):
            logprobs = []
            for row in sequences:
                each = model(row.tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, row.tokens[1:, None])[:, 0]
                logprobs.append(each[-len(row.trained) :][row.trained])
            (-advantage * torch.cat(logprobs).mean() / 35).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm().item()


def test_the_asynchronous_loop_trains_a_branching_agent_on_two_ranks(python, miles, tiny_model, tmp_path):
    write_config(tmp_path, tiny_model, agent={"function": f"{tmp_path}/mine.py:solve"}, rewards=[])
    # sdpa would let packed rows see each other, so each goes alone.
    flags = f"""--hf-checkpoint {tiny_model} {SIZES} --actor-num-gpus-per-node 2 --lr 1e-3 --num-rollout 5
        {code_in("miles.md", "Train an agent", "text")[1]} --max-tokens-per-gpu 1"""
    run = MilesRun(python, miles, tmp_path, "records", "train_async.py", flags)
    assert run.steps == list(range(5))
    assert [sum(not row.trained.any() for row in run.rows(step)) for step in run.steps] == [1] * 5
    rows = [row for row in run.rows(0) if row.trained.any()]
    assert len(rows) > 35
    assert run.largest_gap(0) < 1e-4
    assert run.largest_gap(1) > 1e-2  # it was sampled while step 0 was trained
    norms = run.logged("train/grad_norm")[0], gradient_norm_by_hand(rows)
    print(f"{len(rows)} sequences, gradient norms {norms}")
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    assert run.logged("rollout/service/max_staleness") == [0, 1, 1, 1, 1]


def test_two_ranks_train_on_images_and_text_as_they_were_sampled(python, miles, tmp_path):
    """Qwen2.5-VL would not do: SGLang rejects the names under which Miles sends its vision tower."""
    model = save_vision_model(tmp_path / "model", "qwen3_vl")
    write_config(tmp_path, model, batch={"max_staleness": 0}, shuffle=False)
    (tmp_path / "photo.png").write_bytes(picture(1))
    # An odd number of samples has no image, so the ranks cannot all meet images at the same time.
    rows = [{"prompt": "See <image>" * count + "Go.", "images": ["photo.png"] * count} for count in (0, 1, 1, 2)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows * 2)))
    flags = f"""--hf-checkpoint {model} --rollout-batch-size 4 --n-samples-per-prompt 3 --global-batch-size 12
        --rollout-max-response-len 8 --micro-batch-size 1 --actor-num-gpus-per-node 2 --lr 1e-3 --num-rollout 2"""
    run = MilesRun(python, miles, tmp_path, "records", "train.py", flags)
    image_token = json.loads((model / "config.json").read_text())["image_token_id"]
    assert {row.tokens[: -len(row.trained)].tolist().count(image_token) for row in run.rows(1)} == {0, 6, 12}
    assert run.logged("train/grad_norm")[0] > 0
    gap = max(run.largest_gap(step) for step in (0, 1))
    print(f"The largest gap is {gap:.1e}")
    assert gap < 1e-4
