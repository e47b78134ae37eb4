"""Who may ask the service what. The routes are real, and the core behind them runs in virtual time."""

import gzip
import math
import re

import pytest
from aiohttp.test_utils import TestClient, TestServer
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from rollout_service import Evaluation, RolloutStalled
from rollout_service.core import events
from rollout_service.core.messages import ERROR_CAUSES
from rollout_service.history.folder import HistoryFolder
from rollout_service.server.credentials import Credentials
from rollout_service.server.gateway import Gateway
from rollout_service.server.overview import overview_of
from rollout_service.server.routes import application
from rollout_service.server.status_page import StatusPage
from tests.support.histories import Recording
from tests.support.world import World, config_of

QUOTE = "plugh"  # what a model has said
MADE = "made-up"
JSON = {"Content-Type": "application/json", "Authorization": f"Bearer {MADE}"}
ACK = b'{"call": "ack", "id": "a", "step": 0}'


class Supervisor:
    def __init__(self, world):
        self.world = world
        self.calls = []

    async def snapshot(self):
        return self.world.run.snapshot()

    async def call(self, call):
        self.calls.append(call)


@pytest.fixture
async def serve(tmp_path):
    clients = []

    async def serve(world, token=None, history=None):
        gateway = Gateway(world.config)
        supervisor = Supervisor(world)
        gateway.route_to(supervisor)
        page = StatusPage(lambda: overview_of(gateway), history)
        credentials = Credentials(token)
        credentials.made = MADE
        clients.append(TestClient(TestServer(application(gateway, page, credentials))))
        await clients[-1].start_server()
        return clients[-1], supervisor.calls

    yield serve
    for client in clients:
        await client.close()


@pytest.mark.parametrize("chosen", [None, "secret"])
async def test_every_route_but_the_listed_ones_needs_a_token(serve, tmp_path, chosen):
    client, calls = await serve(World(config_of()), token=chosen, history=HistoryFolder(tmp_path))
    routes = {(route.method, route.resource.canonical) for route in client.app.router.routes()}
    for given in ("", "Bearer ", "Bearer None", "Bearer wrong"):
        answers = [
            (path, await client.request(method, path, headers={"Authorization": given})) for method, path in routes
        ]
        served = {path for path, answer in answers if answer.status != 401 and "." not in path}
        assert served == {"/", "/health", "/metrics", "/page/overview", "/page/poll", "/page/curves"}
    assert not calls


@pytest.mark.parametrize("token", [MADE, "secret"])
async def test_the_made_token_and_the_chosen_one_serve_from_any_host(serve, token):
    client, _ = await serve(World(config_of()), token="secret")
    headers = JSON | {"Host": "rollout.example", "Authorization": f"Bearer {token}"}
    assert (await client.post("/v1/call", data=ACK, headers=headers)).status == 200


async def test_steering_needs_the_token_and_values_that_can_be_used(serve):
    client, calls = await serve(World(config_of()), token="secret")
    steer = {"call": "steer", "id": "a", "weights": {"p": 0.5}}
    assert (await client.put("/v1/rows", data=b"w1")).status == 401
    assert (await client.post("/v1/call", json=steer)).status == 401
    token = {"Authorization": "Bearer secret"}
    assert (await client.put("/v1/rows", data=b"", headers=token)).status == 400
    for bad in ({"weights": {"p": -1}}, {"max_new_tokens": 0}, {"max_new_tokens": {"p": 1.5}}):
        assert (await client.post("/v1/call", json=steer | bad, headers=token)).status == 400
    assert (await client.post("/v1/call", json=steer, headers=token)).status == 200
    assert len(calls) == 1


async def test_an_id_names_one_call(serve):
    client, calls = await serve(World(config_of()))
    bodies = [ACK, ACK, ACK.replace(b"0}", b"1}"), b'{"call": "pause", "id": "a"}']
    assert [(await client.post("/v1/call", data=body, headers=JSON)).status for body in bodies] == [200, 200, 400, 400]
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("body", "status"), [(gzip.compress(ACK), 200), (ACK, 400), (gzip.compress(ACK)[:20], 400)], ids=range(3)
)
async def test_a_body_that_is_not_the_gzip_it_claims_to_be_is_refused(serve, body, status):
    client, _ = await serve(World(config_of()))
    assert (await client.post("/v1/call", data=body, headers=JSON | {"Content-Encoding": "gzip"})).status == status


def judged_world(tmp_path, reason_of):
    """Its filter's source spells one reason. `reason_of` gives each group's, by its id."""
    (tmp_path / "mine.py").write_text("def picky(group): return Verdict(False, 'too short')")
    world = World(config_of(filters=[f"{tmp_path}/mine.py:picky"], budget={"max_resubmissions": 30}))
    carry_out = world.carry_out

    def judge(command):
        if group := getattr(command, "group", None):
            world.later(0, lambda: world.handle(events.Filtered(group.group_id, reason_of(group.group_id), None)))
        carry_out(command)

    world.carry_out = judge
    return world


@pytest.mark.parametrize("trouble", ["reasons", "budget", "engine", "stall"])
@pytest.mark.parametrize(("chosen", "reason"), [("secret", QUOTE), (None, f"it said {QUOTE}"), (None, f"42{QUOTE}")])
async def test_no_text_of_a_sample_shows_without_the_token(serve, tmp_path, trouble, chosen, reason):
    world = judged_world(tmp_path, lambda group_id: reason if group_id % 4 else "too short")
    world.until(lambda: world.failure if trouble == "budget" else world.journal.total("rejected") >= 20)
    if trouble in ("engine", "stall"):
        world.crash_engine(0, cause=f"cannot go on from {QUOTE}")
    if trouble == "stall":
        world.handle(events.Crashed(RolloutStalled(world.run.snapshot().awaited)))
    client, _ = await serve(world, token=chosen)
    routes = ["/metrics", "/page/overview", "/page/poll", "/health"]
    strangers = [await (await client.get(route)).text() for route in routes]
    owners = [await (await client.get(route, headers=JSON)).text() for route in routes]
    assert [QUOTE in text for text in strangers] == [False] * 4
    assert [QUOTE in text for text in owners] == [True, True, True, trouble != "reasons"]
    counts = world.journal.counts["rejected"]
    assert f'reason="too short"}} {counts["too short"]}.0' in strangers[0]
    assert re.search(rf'reason="hidden_\w+"}} {counts[reason]}.0', strangers[0])


async def test_a_scrape_without_the_token_has_every_series(serve, tmp_path):
    names = ["too_long_3", "tests/unit", "pass@1", "Größe", f"it said {QUOTE}", "it said 42"]
    world = judged_world(tmp_path, lambda group_id: names[group_id % len(names)])
    world.until(lambda: world.journal.total("rejected") >= 20)
    snapshot = world.run.snapshot()
    scores = {name: float(index) for index, name in enumerate(names)}
    rates = replace(snapshot.rates, scores_before_filter=scores, scores_after_filter=scores)
    world.run.snapshot = lambda: replace(snapshot, rates=rates)
    client, _ = await serve(world)
    first, second, owners = [await (await client.get("/metrics", headers=each)).text() for each in ({}, {}, JSON)]
    assert first == second
    assert re.sub(r"hidden_\w+", "?", first) == re.sub(r"it said \w+", "?", owners)
    assert len(set(re.findall(r"hidden_\w+", first))) == 2


async def test_nor_do_the_names_of_curves(serve, tmp_path):
    with Recording(tmp_path) as recording:
        recording.batch({"rejected_for": QUOTE}, {"scores": {QUOTE: 1.0}})
    client, _ = await serve(World(config_of()), token="secret", history=HistoryFolder(tmp_path))
    strangers = await (await client.get("/page/curves")).text()
    owners = await (await client.get("/page/curves", headers={"Authorization": "Bearer secret"})).text()
    assert (QUOTE in strangers, "acceptance_rate" in strangers) == (False, True)
    assert all(name in owners for name in (f"rejected/{QUOTE}", f"set/train/score/{QUOTE}/after_filter"))


async def series_of(client, name):
    families = text_string_to_metric_families(await (await client.get("/metrics")).text())
    return {"/".join(s.labels.values()): s.value for family in families for s in family.samples if s.name == name}


async def test_errors_and_refusals_have_series_from_the_start(serve):
    client, _ = await serve(World(config_of()))
    assert await series_of(client, "rollout_episode_errors_total") == dict.fromkeys(ERROR_CAUSES, 0)
    rates = await series_of(client, "rollout_episode_error_rate")
    assert [math.isnan(rates[cause]) for cause in ERROR_CAUSES] == [True] * len(ERROR_CAUSES)
    assert (await series_of(client, "rollout_agent_refusals_total"))["context_full"] == 0


async def test_errors_refusals_and_unscored_prompts_show_without_the_token(serve):
    world = World(config_of())
    world.batch(0)
    plain = world.run.snapshot()
    shares = {"exit": 0.001, "timeout": 0.25}
    result = Evaluation("test", 0, prompts=1, failed=2, skipped=3, episode_errors=4, mean_reward=1 / 6, pass_at_k={})
    world.run.snapshot = lambda: replace(
        plain,
        rates=replace(plain.rates, groups=500, episode_errors=shares),
        distributions=replace(plain.distributions, episode_errors={"exit": 7}, refused_requests={"unsupported": 2}),
        status=replace(plain.status, evaluations=[result]),
    )
    client, _ = await serve(world, token="secret")
    none = dict.fromkeys(ERROR_CAUSES, 0)
    assert await series_of(client, "rollout_episode_errors_total") == none | {"exit": 7}
    assert await series_of(client, "rollout_episode_error_rate") == none | shares
    assert (await series_of(client, "rollout_agent_refusals_total"))["unsupported"] == 2
    prompts = await series_of(client, "rollout_evaluation_prompts")
    assert prompts == {"scored/test": 1, "failed/test": 2, "skipped/test": 3}
    assert await series_of(client, "rollout_evaluation_episode_errors") == {"test": 4}
    assert (await (await client.get("/health")).json())["episode_errors"] == shares
    tiles = (await (await client.get("/page/overview")).json())["figures"]["tiles"]
    assert [(tile["figure"], tile["detail"]) for tile in tiles if tile["name"] == "Errors"] == [
        ("25.1% of samples", "In the last 500 groups: 25% timeout, 0.1% exit. Requests refused: 2 unsupported.")
    ]
