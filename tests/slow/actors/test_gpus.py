"""Whole services on a machine with eight pretend GPUs: a driver library that only counts them."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import fake_engine
from tests.support.fake_engine import FakeEngine
from tests.support.services import ROOT, Service, attached, eventually, free_port, settings_in, title_of
from tests.support.words import CONTEXT
from tests.verl.runs import on_loopback

DRIVER = """
#include <string.h>
int nvmlInitWithFlags(int flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 8; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { return 0; }
int nvmlDeviceGetName(void *handle, char *name, unsigned size) { strcpy(name, "NVIDIA H100"); return 0; }
"""
TRAINER = """
import json, os, sys, psutil, rollout_service

with rollout_service.launch(sys.argv[1]) as client:
    client.batch(0)
    found = {"trainer": dict(os.environ)}
    for child in psutil.Process().children(recursive=True):
        for name, module in {"service": "rollout_service.cli.launched", "engine": "tests.support.fake_engine"}.items():
            if child.is_running() and module in child.cmdline()[:4]:
                found[name] = child.environ()
    with open(sys.argv[2], "w") as file:
        json.dump(found, file)
"""


@pytest.fixture(scope="module")
def eight_gpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", folder / "libnvidia-ml.so.1", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0,1,2,3"}


@pytest.fixture
def engine(tmp_path):
    return {"kind": "sglang", "python": fake_engine.interpreter(tmp_path)}


def test_engines_take_the_named_gpus_and_no_others(eight_gpus, engine, tiny_model, tmp_path):
    def taken():
        eventually(lambda: set(service.health().get("engines", ())) == {"serving"})
        servers = [each for each in service.processes("support.fake_engine") if "lifeline" not in title_of(each)]
        assert all("--tp-size 2" in title_of(server) for server in servers)
        return sorted(sorted(server.environ()["CUDA_VISIBLE_DEVICES"].split(",")) for server in servers)

    engine |= {"gpus": [4, 5, 6, 7], "args": {"tensor_parallel_size": 2}}
    with Service(tmp_path, tiny_model, eight_gpus, engine=engine) as service:
        service.connect().batch(0)
        assert taken() == [["4", "5"]]
        assert "despite CUDA_VISIBLE_DEVICES=0,1,2,3" in service.output
        assert "2 of the 4 GPUs in engine.gpus will be idle" in service.output
        assert service.command("add-engine")[0] == 0
        eventually(lambda: service.health()["engines"] == ["serving"] * 2)
        assert taken() == [["4", "5"], ["6", "7"]]
        assert "The run has only engine.gpus [4, 5, 6, 7]" in service.command("add-engine")[1]


def test_a_teacher_has_gpus_of_its_own_from_the_same_list(eight_gpus, engine, tiny_model, tmp_path):
    teachers = [{"name": "big", "model": str(tiny_model), "gpus_per_replica": 2}]
    with Service(tmp_path, tiny_model, eight_gpus, engine=engine | {"gpus": [1, 2, 3]}, teachers=teachers) as service:
        assert "big_logprobs" in service.connect().batch(0).to_torch()
        servers = [each for each in service.processes("support.fake_engine") if "lifeline" not in title_of(each)]
        taken = {"--tp-size 2" in title_of(each): each.environ()["CUDA_VISIBLE_DEVICES"].split(",") for each in servers}
        assert (len(taken[True]), sorted(taken[True] + taken[False])) == (2, ["1", "2", "3"])
        assert "will be idle" not in service.output


def test_a_gpu_that_does_not_exist_is_refused(eight_gpus, tiny_model, tmp_path):
    service = Service(tmp_path, tiny_model, eight_gpus, engine={"gpus": [7, 8]}).start()
    assert service.process.wait(120) == 2
    assert "engine.gpus: there is no GPU 8. This machine has 8, numbered from 0." in service.output


@pytest.mark.parametrize(("gpus", "taken"), [([6], "6"), ([], "0")])
def test_a_trainer_under_torchrun_launches_engines_that_are_none_of_its_ranks(
    eight_gpus, engine, tiny_model, tmp_path, gpus, taken
):
    settings_in(tmp_path, tiny_model, engine=engine | {"gpus": gpus})
    (tmp_path / "train.py").write_text(TRAINER)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [*torchrun, tmp_path / "train.py", tmp_path / "config.yaml", tmp_path / "found.json"]
    done = subprocess.run(command, env=os.environ | eight_gpus, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "found.json").read_text())

    def of_the_launcher(process):
        return {
            name for name in found[process] if name.startswith(("TORCHELASTIC", "MASTER", "ROLE")) or "RANK" in name
        }

    assert {"TORCHELASTIC_USE_AGENT_STORE", "RANK"} <= of_the_launcher("trainer")
    assert of_the_launcher("service") == of_the_launcher("engine") == set()
    assert found["engine"]["CUDA_VISIBLE_DEVICES"] == taken
    assert "despite" not in done.stderr
    assert ("the first GPUs that the trainer sees" in done.stderr) == (not gpus)


def test_an_attached_server_with_more_context_than_the_model_gets_prompts_that_need_it(tiny_model, tmp_path):
    with FakeEngine(tiny_model) as fake:
        fake.model.settings["max_req_input_len"] = 2 * CONTEXT
        rows = ["w1 " * CONTEXT, "w2 " * 2 * CONTEXT]
        with Service(tmp_path, tiny_model, engine=attached(fake), rows=rows) as service:
            assert {group.prompt_id for group in service.connect().batch(0).groups} == {"train:1"}
            assert f"exceed the context of {2 * CONTEXT}" in service.output


BESIDE_VERL = """
import json, sys, psutil, ray, rollout_service
from tests.adapters.test_verl_settings import config_of
from tests.support.services import title_of
from rollout_service.trainers.verl.host import LaunchedService
from rollout_service.trainers.verl.options import AdapterOptions

ray.init("local", num_cpus=2, num_gpus=8, include_dashboard=False)
config = config_of(sys.argv[1])
service = LaunchedService(config, AdapterOptions(settings=json.loads(sys.argv[2])), {})
rollouts = rollout_service.connect(service.link)
rollouts.batch(0)
trainers = ray.get(ray.remote(num_gpus=4)(lambda: ray.get_gpu_ids()).remote())
servers = []
while len(servers) < 2:
    children = psutil.Process().children(recursive=True)
    servers = [each for each in children if "tests.support.fake_engine" in title_of(each).split()[:4]]
engines = [each.environ()["CUDA_VISIBLE_DEVICES"].split(",") for each in servers]
service.close()
print(json.dumps([list(map(int, gpus)) for gpus in [trainers, *engines]]))
"""


def test_verls_adapter_gives_the_engines_the_gpus_that_verl_leaves(eight_gpus, engine, tiny_model, tmp_path):
    settings = settings_in(tmp_path, tiny_model, engine=engine, evaluations=[])
    overrides = "actor_rollout_ref.rollout.name=sglang"
    variables = on_loopback(tmp_path) | eight_gpus | {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    command = [sys.executable, "-c", BESIDE_VERL, overrides, json.dumps(settings)]
    done = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    taken = json.loads(done.stdout.splitlines()[-1])
    assert list(map(len, taken)) == [4, 2, 2]
    assert sorted(gpu for gpus in taken for gpu in gpus) == list(range(8))
