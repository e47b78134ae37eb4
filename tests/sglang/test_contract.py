import json
import shutil

import pytest
import pytest_asyncio

from rollout_service.usercode.process import CallFailed
from tests.support.contract import EngineContract, running
from tests.support.words import BOS

VERDICT = json.dumps({"reason": "Fair.", "score": 3})


def save_tokenizer_with_verdict(model, folder):
    """BOS is spelled as a verdict, so that a random model can be made to give one. Other tests' texts skip it."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    for file in folder.glob("*token*.json"):
        file.write_text(file.read_text().replace('"<s>"', json.dumps(VERDICT)))
    return folder


class TestSglang(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def folders(cls, checkpoints):
        return checkpoints

    @pytest_asyncio.fixture(scope="class", loop_scope="module")
    @classmethod
    async def rig(cls, engine, tiny_model, tmp_path_factory):
        tokenizer = save_tokenizer_with_verdict(tiny_model, tmp_path_factory.mktemp("tokenizer"))
        engine = engine | {"args": {"tokenizer_path": str(tokenizer)}}
        async with running(tiny_model, engine, tmp_path_factory.mktemp("logs"), sampling={"top_k": 5}) as rig:
            yield rig

    async def test_no_warm_up_request_joins_the_first_samples(self, rig):
        assert (await rig.engine.api.get("server_info"))["skip_server_warmup"] is True

    async def test_renormalized_log_probs_come_with_top_k(self, rig):
        response = await rig.sample(top_k=5)
        assert (response.per_token["renormalized_logprobs"] > response.logprobs).all()

    async def test_a_judge_reads_the_servers_own_chat_route(self, rig, group_scorer_of):
        args = {"url": f"{rig.engine.api.url}/v1", "model": "tiny", "template": "{completion}", "max_score": 4}

        async def judged(**request):
            entry = {"function": "judge", "args": args | {"request": request}}
            [reward_sum] = await (await group_scorer_of(entry))(["w1 w2"])
            return reward_sum.reward, reward_sum.notes

        forced = {"logit_bias": {str(BOS): 100}, "skip_special_tokens": False, "no_stop_trim": True}
        assert await judged(stop_token_ids=[BOS], max_tokens=4, **forced) == (0.75, {"reason": "Fair."})
        with pytest.raises(CallFailed, match="cut off"):
            await judged(max_tokens=1, **forced)
