"""A service with default settings has a token, and its own user needs to know nothing of it."""

import os
import pty
import subprocess
import urllib.error
import urllib.request

import pytest

import rollout_service
from tests.support.services import BIN, attached, settings_in


@pytest.fixture(autouse=True)
def no_chosen_token(monkeypatch):
    monkeypatch.delenv("ROLLOUT_SERVICE_TOKEN", raising=False)


def in_a_terminal(*words):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        subprocess.run([BIN / "rollout-service", *words], stdout=terminal, check=True)
        return screen.read(2**16).decode()


def test_the_commands_find_the_token_and_only_the_link_shows_it(service_of):
    with service_of(env={"HOME": "/nowhere"}) as service, service.connect() as client:
        client.batch(0)
        assert service.link == f"{service.url}/#token={service.token}"
        assert service.request("/v1/row?prompt_id=train:1", stranger=True)[0] == 401
        assert service.command("steer", "--max-new-tokens", 4)[0] == 0
        assert service.link in in_a_terminal("status", service.folder / "run")
        written = b"".join(path.read_bytes() for path in (service.folder / "run").rglob("*") if path.is_file())
        written += service.command("status")[1].encode()
        written += "".join(f"{each.cmdline()} {each.environ()}" for each in service.processes()).encode()
        assert service.token.encode() not in written
    assert service.token is None


def test_launch_has_a_token_and_leaves_the_environment_alone(on_cluster, fake, tiny_model, tmp_path, capfd):
    before = dict(os.environ)
    with rollout_service.launch(settings_in(tmp_path, tiny_model, engine=attached(fake))) as launched:
        with rollout_service.connect(launched.url) as second:
            assert len(second.batch(0).groups) == 4
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"{launched.url}/v1/status")
        assert dict(os.environ) == before
    assert "token=" not in launched.url + capfd.readouterr().err
