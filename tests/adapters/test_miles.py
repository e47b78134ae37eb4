"""The real loader, types, reward and filter of miles-rl 0.0.2. The test plays its trainer, which that package lacks."""

import contextlib
import json
import threading
import time
import urllib.request
from argparse import Namespace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from miles.rollout.base_types import RolloutFnConstructorInput, RolloutFnEvalInput, RolloutFnTrainInput
from miles.rollout.inference_rollout.compatibility import call_rollout_function, load_rollout_function
from miles.utils.types import Sample

from rollout_service import ConfigError, ResubmissionBudgetExceeded
from rollout_service.trainers import slime
from rollout_service.trainers.slime.flags import check_top_p
from tests.support.docs import code_in
from tests.support.fake_engine import marked_checkpoint
from tests.support.routing_engine import RoutingEngine, as_moe, expected_routing
from tests.support.services import eventually

HEADING = "Add the adapter"


@pytest.fixture
def fake(tiny_model):
    with RoutingEngine(tiny_model) as fake:
        yield fake


@pytest.fixture
def router(fake):
    class Router(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/list_workers" else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"urls": [f"{fake.url}@{rank}" for rank in (0, 1)]}).encode())

    with HTTPServer(("127.0.0.1", 0), Router) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_address
        server.shutdown()


@pytest.fixture
def trainer_of(on_cluster, router, fake, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROLLOUT_SERVICE_CONFIG", "config.yaml")
    label = " ".join(f"w{word}" for word in range(0, 1000, 9))
    for name, rows in (("train", 100), ("test", 3)):
        lines = [json.dumps({"prompt": f"w{row}", "label": label}) for row in range(rows)]
        if name == "test":
            lines.append(json.dumps({"prompt": "w1 " * 50_000, "label": label}))  # too long, so it is skipped
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    teacher = {"name": "big", "model": str(tiny_model), "urls": [fake.url]}
    more = f"budget: {{stall_seconds: 20}}\nteachers: {json.dumps([teacher])}"
    (tmp_path / "config.yaml").write_text(code_in("miles.md", HEADING, "yaml")[0] + more)

    model = as_moe(tiny_model, tmp_path / "moe")

    def post(route, **body):
        urllib.request.urlopen(f"{fake.url}/{route}", json.dumps(body).encode()).close()

    def push(label, marker, pause_seconds=0):
        post("pause_generation", mode="abort" if marker % 2 else "retract")
        time.sleep(pause_seconds)
        folder = marked_checkpoint(tiny_model, tmp_path / f"weights-{marker}", marker)
        post("update_weights_from_disk", model_path=str(folder), weight_version=str(label))
        post("continue_generation")

    @contextlib.contextmanager
    def trainer_of(start=0, group_size=4):
        args = Namespace(hf_checkpoint=str(model), rollout_batch_size=3, n_samples_per_prompt=group_size)
        args.use_rollout_routing_replay = True
        args.sglang_router_ip, args.sglang_router_port = router
        args.rollout_max_response_len, args.start_rollout_id = 30, start
        push(1, start)
        path = code_in("miles.md", HEADING, "text")[0].split()[1]
        function = load_rollout_function(RolloutFnConstructorInput(args, None), path)
        try:
            yield (
                lambda request: call_rollout_function(function, request),
                push,
                lambda: slime._sessions[id(args)].client,
            )
        finally:
            slime._sessions.pop(id(args)).client.close()

    return trainer_of


def check(output, step, client):
    ours = client.batch(step)
    assert [len(group) for group in output.samples] == [4] * 3
    for theirs, sample in zip((each for group in output.samples for each in group), ours.samples, strict=True):
        assert type(theirs) is Sample
        theirs.validate()
        assert theirs.tokens == [*sample.prompt_ids, *sample.response_ids]
        assert (theirs.response_length, theirs.reward) == (len(sample.response_ids), sample.reward)
        assert theirs.rollout_log_probs == [-(version + 0.5) for version in sample.versions]
        assert theirs.rollout_routed_experts.dtype == "int32"
        assert theirs.rollout_routed_experts.tolist() == expected_routing(sample).tolist()
        assert [int(-logprob) for logprob in theirs.teacher_log_probs] == sample.response_ids.tolist()
    return {int(version) for sample in ours.samples for version in sample.versions}


def test_its_loader_takes_our_function_through_pushes_an_evaluation_and_a_resume(trainer_of, fake):
    fake.model.step_seconds = 0.01
    with trainer_of() as (call, push, client):
        for step in range(4):
            assert check(call(RolloutFnTrainInput(step)), step, client()) <= {step - 1, step}
            push(step + 2, step + 1, pause_seconds=6 * (step == 2))  # beyond a request's usual deadline
        evaluated = call(RolloutFnEvalInput(3))
        assert (len(evaluated.data["test"]["rewards"]), evaluated.data["test"]["rewards"][-1]) == (4, 0)
        assert evaluated.metrics == {
            f"eval/test/{name}": count
            for name, count in {"prompts": 3, "failed": 0, "skipped": 1, "episode_errors": 0}.items()
        }
        assert (client().status().version, client().status().groups["failed"]) == (4, 0)
    eventually(lambda: not fake.generations)
    with trainer_of(start=2) as (call, push, client):
        assert check(call(RolloutFnTrainInput(2)), 2, client()) == {2}
        push(2, 3)
        assert check(call(RolloutFnTrainInput(3)), 3, client()) <= {2, 3}


def test_its_filter_with_groups_of_one_raises_where_miles_loops_for_ever(trainer_of):
    with trainer_of(group_size=1) as (call, _, _), pytest.raises(ResubmissionBudgetExceeded, match="zero_std_0"):
        call(RolloutFnTrainInput(0))


def test_top_p_is_refused_at_the_start_only_where_samples_must_have_its_token_sets(monkeypatch):
    monkeypatch.setenv("ROLLOUT_SERVICE_CONFIG", "config.yaml")
    args = Namespace(rollout_top_p=0.9)
    check_top_p(args)
    monkeypatch.setattr(Sample, "rollout_top_p_token_ids", None, raising=False)  # as slime's class has it
    check_top_p(Namespace(rollout_top_p=1.0))
    with pytest.raises(ConfigError, match="Use --rollout-top-p 1"):
        slime.generate_rollout(args, 0, None)
