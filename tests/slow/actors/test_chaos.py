from tests.support.chaos import KINDS, Chaos


def test_every_part_is_killed_and_frozen_and_nothing_is_lost_or_repeated(tmp_path, tiny_model):
    report = Chaos(tmp_path, tiny_model, seed=1).run(kills=len(KINDS), stops=len(KINDS))
    assert set(report["kills"]) == {kind.removesuffix(", long") for kind in report["stops"]} == set(KINDS)
    assert report["steps_by_ranks"].keys() == {1, 2}
    assert report["changes"]["add_rows"] > 0
    assert report["ledger"]["discarded"] > 0
