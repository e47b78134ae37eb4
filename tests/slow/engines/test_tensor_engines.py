"""Users' own engines, through a whole service."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import rollout_service
from rollout_service.examples.gaussian_policy import Policy
from rollout_service.testing import check_engine
from tests.support import bit_patterns
from tests.support.bit_patterns import bits_of, tensors_of
from tests.support.services import ROOT, eventually

GAUSSIAN = "rollout_service.examples.gaussian_policy:GaussianPolicy"


@pytest.fixture
def patterns_of(service_of):
    def patterns_of(megabytes=0, **changes):
        engine = {"kind": f"{bit_patterns.__file__}:BitPatterns", "args": {"megabytes": megabytes}}
        return service_of(model="none", engine=engine, rewards=[f"{bit_patterns.__file__}:parity"], **changes)

    return patterns_of


def test_every_dtype_keeps_its_bits_through_worker_journal_restart_and_client(patterns_of):
    service = patterns_of(batch={"groups": 8, "group_size": 4})
    with service, service.connect() as client:
        seeds = [[sample.seed for sample in client.batch(step).samples] for step in (0, 1)]
        service.process.kill()
        service.process.wait()
        service.start()
        samples = [client.batch(step).samples for step in (0, 1)]
    assert [[sample.seed for sample in batch] for batch in samples] == seeds
    for sample in samples[0] + samples[1]:
        assert bits_of(sample.tensors) == bits_of(tensors_of(sample.seed))
        assert sample.logprobs.tobytes() == np.array([-0.0, -1e-45, -sample.seed], np.float32).tobytes()
    [edges] = [t for n, t in sample.tensors.items() if n.startswith("edges") and t.dtype.name == "bfloat16"]
    assert (str(edges[0]), 0 < float(edges[1]) < 1e-38, np.isnan(float(edges[2]))) == ("-0", True, True)


def test_an_export_has_the_same_bits(patterns_of, tmp_path):
    service = patterns_of().start("--batches", 1, "--out", tmp_path / "out")
    assert service.process.wait(300) == 0, service.output
    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert len(rows) == 16
    for row in rows:
        stored = {t["name"]: (np.dtype(t["dtype"]), tuple(t["shape"]), t["data"]) for t in row["tensors"]}
        assert stored == bits_of(tensors_of(row["seed"]))


def test_the_queue_is_bounded_in_bytes(patterns_of):
    batch = {"groups": 2, "group_size": 2, "max_staleness": None, "max_queued": 50, "max_queued_bytes": "13MB"}
    with patterns_of(1, batch=batch, filters=[]) as service, service.connect() as client:
        eventually(lambda: service.health()["activity"] == "waiting_for_trainer")
        assert (client.status().ready_batches, service.metrics()["rollout_queued_bytes",] // 10**6) == (3, 12)
        with pytest.raises(rollout_service.BatchTimeout, match="max_queued_bytes"):
            client.batch(3, timeout=1)
        client.ack(0)
        assert len(client.batch(3).samples) == 4


@pytest.mark.usefixtures("on_cluster")
def test_the_importance_ratio_is_one_unless_actions_are_rounded(tmp_path):
    def worst_ratio(policy, tensors, actions):
        logprobs = policy(tensors["observations"]).log_prob(actions).sum(-1)
        return ((logprobs - tensors["logprobs"]).exp() - 1).abs().max().item()

    policies = [Policy(3, 1, seed) for seed in (0, 1)]
    with rollout_service.launch(ROOT / "configs/control.yaml", "batch.max_staleness=0") as client:
        for step, policy in enumerate(policies):
            tensors = client.batch(step).to_torch()
            actions = tensors["actions"]
            assert (policy.first.dtype, actions.dtype, actions.shape) == (torch.bfloat16, torch.float32, (16, 100, 1))
            assert tensors["versions"].unique().tolist() == [step]
            assert worst_ratio(policy, tensors, actions) < 1e-5
            assert worst_ratio(policy, tensors, actions.bfloat16().float()) > 1e-3
            assert worst_ratio(policies[1 - step], tensors, actions) > 0.5
            with pytest.raises(rollout_service.WeightsRefused):
                client.update_weights(tmp_path / "absent", version=step + 1)
            client.update_weights(policies[1].save(tmp_path / str(step)), version=step + 1)


def test_the_contract_test_passes_the_example(tmp_path):
    assert check_engine(GAUSSIAN, "random", Policy(3, 1, seed=1).save(tmp_path), "a") is None


@pytest.mark.parametrize(
    ("generate", "complaint"),
    [
        ("{'logprobs': np.zeros(1)}", "must be float32"),
        ("{'logprobs': ZERO, 'action': [0.1]}", "where a NumPy array"),
        ("{'logprobs': ZERO - np.inf}", "not finite"),
        ("{'logprobs': ZERO}", "all clones"),
        ("{'logprobs': ZERO, 'action': np.random.rand(1)}", "one seed gave two samples"),
        ("{'logprobs': ZERO - seed}", "other weights changed nothing"),
    ],
)
def test_the_contract_test_names_what_an_engine_gets_wrong(tmp_path, generate, complaint):
    methods = (
        f"def __init__(self, model): pass\n def load(self, path): pass\n def generate(self, seed): return {generate}"
    )
    (tmp_path / "mine.py").write_text(f"import numpy as np\nZERO = np.zeros(1, 'f4')\nclass Mine:\n {methods}")
    with pytest.raises(AssertionError, match=complaint):
        check_engine(f"{tmp_path}/mine.py:Mine", "model", tmp_path, "a")
