"""Where a run is kept when its config names no folder."""

import pytest

from rollout_service import ConfigError
from rollout_service.cli.run import run
from rollout_service.config.loading import load_config
from rollout_service.config.run_folder import RUNS_VARIABLE, new_run_folder
from rollout_service.service import Service

JOB = "session/runtime_resources/working_dir_files/_ray_pkg_1"


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.delenv(RUNS_VARIABLE)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / JOB).mkdir(parents=True)


def test_each_run_gets_a_folder_that_stays_once_it_has_begun(tmp_path):
    config = load_config("demo", ["http.port=0"])
    with Service(config) as begun, Service(config) as refused:
        assert begun.run_dir != refused.run_dir
        (begun.run_dir / "journal").touch()
    assert list((tmp_path / "runs").iterdir()) == [begun.run_dir]


def test_a_temporary_run_leaves_nothing(tmp_path):
    with Service(load_config("demo", ["http.port=0", "temporary=true"])) as service:
        (service.run_dir / "journal").touch()
    assert not service.run_dir.exists()
    assert not (tmp_path / "runs").exists()
    with pytest.raises(ConfigError, match="takes no run_dir"):
        load_config("demo", ["temporary=true", "run_dir=mine"])


def test_a_ray_job_keeps_its_run_in_the_home_folder_or_where_the_variable_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / JOB)
    with new_run_folder() as folder:
        assert folder.parent == tmp_path / "home/runs"
    monkeypatch.setenv(RUNS_VARIABLE, str(tmp_path / "volume"))
    with new_run_folder() as folder:
        assert folder.parent == tmp_path / "volume"


@pytest.mark.parametrize("setting", ["run_dir", "tensorboard", "--out"])
def test_an_output_that_ray_would_delete_is_refused(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / JOB)
    out = tmp_path / JOB / "mine" if setting == "--out" else None
    with pytest.raises(ConfigError, match=f"{setting}: .* which Ray deletes"):
        run(load_config("demo", [] if out else [f"{setting}=mine"]), batches=1, out=out, rejected=False, quiet=True)
    assert not list((tmp_path / JOB).iterdir())


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "runs").touch()
    with pytest.raises(ConfigError, match="Set run_dir, or temporary=true"), new_run_folder():
        pass
