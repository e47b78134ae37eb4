import pytest
import pytest_asyncio

from tests.support.contract import EngineContract, running


class TestSglang(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def folders(cls, checkpoints):
        return checkpoints

    @pytest_asyncio.fixture(scope="class", loop_scope="module")
    @classmethod
    async def rig(cls, engine, sglang_version, tiny_model, tmp_path_factory):
        cls.honours_seeds = not sglang_version.startswith("0.")
        async with running(tiny_model, engine, tmp_path_factory.mktemp("logs"), sampling={"top_k": 5}) as rig:
            yield rig

    async def test_control_routes_need_the_admin_key(self, rig, sglang_version):
        if sglang_version.startswith("0."):
            pytest.skip("0.5.23 takes a key only on its command line, where we put none")
        await super().test_control_routes_need_the_admin_key(rig)

    async def test_no_warm_up_request_joins_the_first_samples(self, rig):
        assert (await rig.engine.api.get("server_info"))["skip_server_warmup"] is True

    async def test_renormalized_log_probs_come_where_the_server_has_them(self, rig, sglang_version):
        response = await rig.sample(top_k=5)
        assert rig.engine.renormalizes or sglang_version.startswith("0.")
        if rig.engine.renormalizes:
            assert (response.per_token["renormalized_logprobs"] > response.logprobs).all()
