"""A program written against a release keeps working. Never edit a release's list: mend the code."""

import pytest

from tests.support.services import ROOT
from tests.support.surface import breaks, surface

RELEASES = sorted((ROOT / "tests/fixtures/surfaces").glob("*.txt"))
CONNECT = {"name connect", "argument connect url", "required connect url"}


def test_all_that_was_released_is_still_there(tmp_path):
    present = surface(tmp_path)
    assert RELEASES
    for release in RELEASES:
        assert breaks(set(release.read_text().splitlines()), present) == [], release.name


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        (CONNECT - {"argument connect url"}, ["argument connect url"]),
        (CONNECT | {"argument connect key", "required connect key"}, ["required connect key"]),
        (CONNECT - {"required connect url"}, []),
        (CONNECT | {"name open_run", "required open_run run_dir"}, []),
    ],
    ids=["removed", "newly required", "made optional", "new function"],
)
def test_what_counts_as_a_break(present, expected):
    assert breaks(CONNECT, present) == expected


def test_only_an_old_section_may_not_gain_a_required_key():
    released = {"setting .", "setting batch", "setting batch.groups", "setting tools"}
    added = {"required . model", "required batch size", "required tools mcp"}
    assert breaks(released, released | added) == ["required . model", "required batch size"]
