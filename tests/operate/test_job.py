"""The service as a Ray job, and on a cluster of several nodes with claimed GPUs."""

import contextlib
import json
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest

import rollout_service
from tests.support import fake_engine
from tests.support.fake_engine import marked_checkpoint
from tests.support.services import (
    BIN,
    MARK,
    ROOT,
    Service,
    attached,
    eventually,
    ray_head,
    ray_node,
    settings_in,
    title_of,
)

NODE = "ROLLOUT_TEST_NODE"


@pytest.fixture(scope="module")
def head():
    with ray_head("--num-gpus=0") as (variables, jobs):
        yield variables, jobs


@pytest.fixture
def submit(head, tmp_path, tiny_model, fake):
    """The job's files have relative paths, so only the copy that Ray carries can be found."""
    (variables, jobs), project = head, tmp_path / "project"
    relative = {"prompts": ["train.jsonl"], "rewards": ["mine.py:parity"], "run_dir": str(tmp_path / "run")}
    settings_in(project, tiny_model, engine=attached(fake), **relative)
    own = {"RAY_ADDRESS": jobs, "RAY_API_SERVER_ADDRESS": jobs, "ROLLOUT_SERVICE_TOKEN": "secret"}

    def submit(*arguments, **changes):
        environment = os.environ | variables | own | {"PATH": f"{BIN}:{os.environ['PATH']}"} | changes
        command = [ROOT / "deploy/submit.sh", "config.yaml", *arguments]
        return subprocess.Popen(
            command, cwd=project, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    return submit


def latest_job(head):
    request = urllib.request.Request(f"{head[1]}/api/jobs/")
    request.add_header("Authorization", f"Bearer {head[0]['RAY_AUTH_TOKEN']}")
    with urllib.request.urlopen(request) as answer:
        return max((job for job in json.load(answer) if job["submission_id"]), key=lambda job: job["start_time"])


def test_a_job_serves_a_trainer_that_knows_only_its_run_dir_and_succeeds(submit, head, tmp_path):
    job = submit("epochs=1", "prompts.0.limit=4", "filters=[]")
    with rollout_service.connect(tmp_path / "run") as client:
        rollout_service.connect(client.url, token="secret").close()
        with pytest.raises(rollout_service.InvalidRequest, match="token"):
            rollout_service.connect(client.url, token="wrong")
        assert all(sample.reward == sample.response_ids[0] % 2 for sample in client.batch(0).samples)
        client.ack(0)
    output = job.communicate()[0]
    assert (job.returncode, latest_job(head)["status"]) == (0, "SUCCEEDED"), output


def test_with_constant_rewards_the_job_fails_with_the_diagnosis(submit, head):
    job = submit("--batches", "1", "rewards=[exact_match]", "budget.max_resubmissions=5")
    output, report = job.communicate()[0], latest_job(head)
    assert (job.returncode, report["status"]) == (1, "FAILED"), output
    assert all(
        words in report["message"] for words in ("ResubmissionBudgetExceeded", "By reason: all wrong", "What to")
    )


def test_a_job_gets_its_keys_unseen_and_keeps_its_run_in_the_home_folder(submit, head, tmp_path):
    keys = {name: f"made-up-{name.lower()}" for name in ("JUDGE_KEY", "WANDB_API_KEY", "FURTHER", "UNASKED")}
    seen = tmp_path / "seen"
    (tmp_path / "project/keys.py").write_text(
        "import json, os\n"
        f"def seen(completion, token_variable):\n    file = open({str(seen)!r} + str(os.getpid()), 'w')\n"
        f"    json.dump([os.environ.get(name) for name in {list(keys)}], file)\n    return 1"
    )
    settings = "rewards=[{function: 'keys.py:seen', args: {token_variable: JUDGE_KEY}}]", "wandb=mine", "run_dir=null"
    variables = keys | {"WANDB_MODE": "offline", "SUBMIT_VARIABLES": "FURTHER ROLLOUT_SERVICE_RUNS"}
    job = submit("--batches", "1", "filters=[]", *settings, **variables, ROLLOUT_SERVICE_RUNS="~/runs")
    output = job.communicate()[0]
    assert job.returncode == 0, output
    assert json.loads(next(tmp_path.glob("seen*")).read_text()) == [*list(keys.values())[:3], None]
    run_dir = Path(re.search(r"The run is kept in (\S+)", output)[1])
    assert rollout_service.open_run(run_dir).steps()["step"].to_pylist() == [0]
    assert "made-up" not in output + json.dumps(latest_job(head))
    home = run_dir.parents[1]  # which is Ray's temporary folder too, with its logs
    assert (home / "session_latest/logs").is_dir()
    assert subprocess.run(["grep", "-rl", "-D", "skip", "made-up", home], capture_output=True).stdout == b""


def test_a_job_needs_the_clusters_token(submit):
    job = submit(RAY_AUTH_TOKEN="another")
    assert "authentication" in job.communicate()[0].lower()
    assert job.returncode != 0


def test_engines_are_placed_on_gpus_and_the_run_outlives_a_node(head, tiny_model, tmp_path):
    def places(title):
        """The node and the GPUs of each such process."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if title in command and "lifeline" not in command and process.environ().get(NODE, "").startswith(mark):
                    gpus = process.environ()["CUDA_VISIBLE_DEVICES"]
                    found.append((process.environ()[NODE].removeprefix(mark), gpus, "--tp-size 2" in command))
        return sorted(found)

    def join(name):
        command = sys.executable, ROOT / "tests/support/ray_worker_node.py"
        return nodes.enter_context(ray_node(variables | {NODE: mark + name}, *command))

    def train(step):
        weights = marked_checkpoint(tiny_model, tmp_path / str(step), step)
        client.update_weights(weights, version=step)
        assert {float(p) for sample in client.batch(step).samples for p in sample.logprobs} == {-(step + 0.5)}

    variables, mark = head[0], tmp_path.name
    engine = {"kind": "sglang", "python": fake_engine.interpreter(tmp_path), "replicas": 2, "gpus_per_replica": 2}
    engine["gpu_wait_seconds"] = 60
    service = Service(tmp_path, tiny_model, variables, engine=engine, batch={"max_staleness": 0})
    with contextlib.ExitStack() as nodes:
        first = join("a")
        assert service.start("engine.gpu_wait_seconds=1").process.wait(120) == 1
        assert "2 engines with 2 GPUs each need 4 GPUs, but the cluster has 2 free" in service.output
        join("b")
        with service.start(), service.connect() as client:
            eventually(lambda: service.health()["engines"] == ["serving"] * 2)
            assert places("support.fake_engine") == [("a", "0,1", True), ("b", "0,1", True)]
            assert nodes_of_actors(head) == {"Assembler": {"head"}, "Queue": {"head"}, "Worker": {"worker"}}
            assert "Add a node first" in service.command("add-engine")[1]
            client.batch(0)

            for process in [*psutil.Process(first.pid).children(recursive=True), psutil.Process(first.pid)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            train(1)
            assert service.health()["status"] == "degraded"
            join("c")
            eventually(lambda: service.health()["engines"] == ["serving"] * 2, seconds=240)
            assert places("support.fake_engine") == [("b", "0,1", True), ("c", "0,1", True)]
            train(2)
            assert client.status().groups["failed"] == 0


def test_a_cluster_with_no_gpu_runs_on_cpus_after_the_wait_and_says_so(tiny_model, tmp_path):
    engine = {"kind": "sglang", "python": fake_engine.interpreter(tmp_path), "gpu_wait_seconds": 1}
    with (
        ray_head("--num-gpus=0", "--include-dashboard=false") as (variables, _),
        Service(tmp_path, tiny_model, variables, engine=engine) as service,
    ):
        service.connect().batch(0)
        assert "Waiting up to 1 s for more. For a cluster of CPUs" in service.output
        assert "The cluster has no GPU, so the engines run on CPUs" in service.output
        servers = [title for title in map(title_of, psutil.process_iter()) if f"--model-path {tiny_model} " in title]
        assert {"--device cpu" in title for title in servers} == {True}


def test_a_late_node_is_asked_for_and_waited_for(tiny_model, tmp_path):
    engine = {"kind": "sglang", "python": fake_engine.interpreter(tmp_path), "args": {"data_parallel_size": 2}}
    engine["gpu_wait_seconds"] = 3600
    with ray_head("--num-gpus=0") as (variables, _):

        def demand():
            """What an autoscaler is told."""
            report = subprocess.run([BIN / "ray", "status"], env=os.environ | variables, capture_output=True, text=True)
            return "{'GPU': 2.0} * 1" in report.stdout.partition("Pending Demands")[2]

        service = Service(tmp_path, tiny_model, variables | {"NCCL_CUMEM_ENABLE": "1"}, engine=engine)
        with service.start():
            eventually(demand)
            assert service.stop() == 0  # a signal ends the wait
        eventually(lambda: not demand())

        with service.start():
            eventually(demand)
            node = variables | {MARK: service.mark}
            with ray_node(node, sys.executable, ROOT / "tests/support/ray_worker_node.py"):
                service.connect().batch(0)
                [server] = [p for p in service.processes("support.fake_engine") if "lifeline" not in title_of(p)]
                assert "--device" not in server.cmdline()
                environment = server.environ()
                assert (environment["CUDA_VISIBLE_DEVICES"], environment["NCCL_CUMEM_ENABLE"]) == ("0,1", "1")
                service.stop()


def nodes_of_actors(head):
    code = """
import json, ray.util.state as state
heads = {node.node_id: node.is_head_node for node in state.list_nodes()}
actors = state.list_actors(filters=[("state", "=", "ALIVE")])
print(json.dumps([(actor.class_name, "head" if heads[actor.node_id] else "worker") for actor in actors]))
"""
    environment = os.environ | head[0] | {"RAY_ADDRESS": head[1]}
    pairs = json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))
    return {name: {node for actor, node in pairs if actor == name} for name in ("Assembler", "Queue", "Worker")}
