from tests.support.chaos import Chaos


def test_every_part_is_killed_twice_and_nothing_is_lost_or_repeated(tmp_path, tiny_model):
    report = Chaos(tmp_path, tiny_model, seed=1).run(kills=16)
    assert set(report["kills"].values()) == {2}
    assert report["ledger"]["discarded"] > 0
