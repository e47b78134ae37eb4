import rollout_service
from tests.support.services import attached, settings_in


def test_with_no_run_dir_the_history_is_kept(on_cluster, fake, tiny_model, tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("ROLLOUT_SERVICE_RUNS")
    monkeypatch.chdir(tmp_path)
    with rollout_service.launch(settings_in(tmp_path, tiny_model, engine=attached(fake), run_dir=None)) as client:
        [folder] = (tmp_path / "runs").iterdir()
        assert f"The run is kept in {folder}\n" in capfd.readouterr().err
        rewards = [sample.reward for sample in client.batch(0).samples]
    kept = rollout_service.open_run(folder).samples(0).to_pylist()
    assert sorted(sample["reward"] for sample in kept if sample["fate"] == "delivered") == sorted(rewards)
