"""Which requests are aborted, by what their engine is seen to do."""

import itertools

import pytest

from rollout_service.core.messages import EngineLoad
from rollout_service.engines.progress import Progress

TIMEOUT = 120


def watch(progress, reading_at, seconds, start=0):
    """A reading each second. Returns when each request was aborted; none answers its abort."""
    aborted = {}
    for now in range(start + 1, start + seconds):
        if reading := reading_at(now):
            progress.read(reading, now)
        for rid in progress.in_doubt(now):
            progress.aborted(rid, now)
            aborted[rid] = now
    return aborted


def with_requests(count, max_new_tokens=32_000):
    progress = Progress(TIMEOUT)
    for rid in range(count):
        progress.sent(rid, max_new_tokens, 0, 0)
    return progress


def test_long_and_waiting_requests_are_left_alone_while_the_engine_makes_tokens():
    progress = with_requests(50)
    assert watch(progress, lambda now: EngineLoad(10, 40, 300 * now), 3600) == {}
    assert progress.speed == pytest.approx(30)


def test_steps_show_progress_where_memory_does_not_grow():
    assert watch(with_requests(5), lambda now: EngineLoad(5, 0, 4096, steps=now), 3600) == {}


def test_requests_on_their_way_raise_no_doubt():
    missing = itertools.cycle([1, 1, 0])
    assert watch(with_requests(50), lambda now: EngineLoad(50 - next(missing), 0, 1500 * now), 1000) == {}


@pytest.mark.parametrize("from_the_backlog", [False, True])
def test_readings_that_all_miss_a_request_being_prefilled_raise_no_doubt(from_the_backlog):
    """SGLang 1.0.1 renews its reading at each prefill, and counts that request as neither running nor waiting."""
    progress = with_requests(1000)

    def reading_at(now):
        if from_the_backlog:
            progress.ended(now, 500, now)
            return EngineLoad(19, 980 - now, 9000, steps=now)
        progress.sent(-now, 32_000, 0, now - 0.5)
        return EngineLoad(999 + now, 0, 9000, steps=now)

    assert watch(progress, reading_at, 900) == {}


@pytest.mark.parametrize("reading", [EngineLoad(5, 0, 900), None])
def test_an_engine_that_makes_nothing_or_gives_no_readings_has_its_requests_tried(reading):
    progress = with_requests(5)
    assert watch(progress, lambda _: reading, 200) == dict.fromkeys(range(5), TIMEOUT + 1)
    assert (progress.lost(2 * TIMEOUT), progress.lost(2 * TIMEOUT + 2)) == ([], list(range(5)))


def test_a_swallowed_request_is_found_alone_on_a_busy_engine():
    progress = with_requests(50)
    watch(progress, lambda now: EngineLoad(50, 0, 1500 * now), 100)
    progress.sent("swallowed", 32_000, 0, 99.5)
    assert watch(progress, lambda now: EngineLoad(50, 0, 1500 * now), 900, start=99) == {
        "swallowed": pytest.approx(99.5 + TIMEOUT / 2, abs=3)
    }


def test_a_request_that_vanishes_halfway_is_found_within_the_timeout():
    aborted = watch(with_requests(5), lambda now: EngineLoad(5 - (now > 300), 0, 150 * now), 900)
    assert aborted == dict.fromkeys(range(5), 300 + TIMEOUT)


def test_another_client_s_requests_do_not_hide_a_swallowed_one_for_ever():
    aborted = watch(with_requests(1, max_new_tokens=300), lambda now: EngineLoad(1, 0, 30 * now), 900)
    assert aborted == {0: pytest.approx(TIMEOUT + 10 * 300 / 30, abs=1)}
