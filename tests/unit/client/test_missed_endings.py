"""What a client tells its trainer of runs that ended between two of its calls."""

import json

import pytest

from rollout_service import ConfigError, RolloutStalled, ServiceUnavailable
from rollout_service.client.link import Link
from tests.support.services import free_port

RUNNING = {"activity": "generating"}
STALLED = {"activity": "failed", "error": "RolloutStalled", "cause": "RolloutStalled: no tokens"}
REFUSED = {"activity": "failed", "error": "ConfigError", "cause": "ConfigError: a changed setting"}


@pytest.fixture
def link():
    """To a service that has gone."""
    return Link(f"http://127.0.0.1:{free_port()}", token=None, reconnect_seconds=0)


def sees(link, health, meanwhile=lambda: None):
    def answer(*_):
        meanwhile()
        return 200, json.dumps(health).encode()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link, "_exchange", answer)
        link.look_for_the_end()


def next_call_raises(link, error):
    with pytest.raises(error):
        link.get("/v1/info", dict)


def test_an_ending_is_raised_once_however_often_it_is_seen(link):
    sees(link, STALLED)
    next_call_raises(link, RolloutStalled)
    sees(link, STALLED)
    next_call_raises(link, ServiceUnavailable)


@pytest.mark.parametrize("between", [[], [RUNNING]], ids=["start unseen", "start seen"])
def test_the_ending_of_the_next_run_is_raised_too(link, between):
    sees(link, STALLED)
    next_call_raises(link, RolloutStalled)
    for health in [*between, REFUSED]:
        sees(link, health)
    next_call_raises(link, ConfigError)


def test_a_late_answer_from_before_the_ending_does_not_repeat_it(link):
    def a_call_meets_the_ending():
        problem = {"error": "RolloutStalled", "message": "no tokens"}
        link._exchange = lambda *_, **__: (500, json.dumps(problem).encode())
        next_call_raises(link, RolloutStalled)

    sees(link, RUNNING, meanwhile=a_call_meets_the_ending)
    sees(link, STALLED)
    next_call_raises(link, ServiceUnavailable)
