"""Whether an address names a host or a run folder."""

import pytest

from rollout_service.client.address import Address


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def publish(folder):
    folder.mkdir(parents=True)
    (folder / "address").write_text("http://127.0.0.1:1234\n")


@pytest.mark.parametrize("given", ["runs/example", "runs/2026-01-01T10:00/v1.2", "example/", "./example"])
def test_a_folder_that_does_not_exist_yet_is_waited_for(given, tmp_path):
    address = Address(given)
    with pytest.raises(FileNotFoundError):
        address.open(1)
    publish(tmp_path / given)
    assert address.open(1)[0].port == 1234


@pytest.mark.parametrize("given", ["example", "runs.old/example"])
def test_a_name_that_could_be_a_host_becomes_the_folder_once_that_exists(given, tmp_path, monkeypatch):
    address = Address(given)
    assert address.open(1)[0].port == 80
    publish(tmp_path / given)
    monkeypatch.chdir(tmp_path.parent)
    assert address.open(1)[0].port == 1234


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("node3:8080", ("node3", 8080, "")),
        ("node3:8080/rollout", ("node3", 8080, "/rollout")),
        ("proxy.example/rollout", ("proxy.example", 80, "/rollout")),
        ("http://runs/example", ("runs", 80, "/example")),
        ("[::1]:8080", ("::1", 8080, "")),
    ],
)
def test_hosts_stay_hosts(given, expected):
    connection, prefix = Address(given).open(1)
    assert (connection.host, connection.port, prefix) == expected
