"""Each kind of engine is complete, and keeps its own words to its own files."""

import inspect
import pkgutil
from pathlib import Path

import pytest

from rollout_service import ConfigError
from rollout_service.config.engines.kinds import key_variables, kinds
from rollout_service.config.loading import load_config
from rollout_service.engines.kinds import engine_class
from rollout_service.engines.tokens.backend import Backend

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("kind", kinds())
def test_each_kind_of_config_has_an_engine_that_gives_the_whole_protocol(kind):
    assert not inspect.isabstract(engine_class(kinds()[kind]()))


@pytest.mark.parametrize("kind", [kind for kind, section in kinds().items() if section.makes_tokens])
def test_each_token_kind_has_a_backend_with_every_method(kind):
    backend = pkgutil.resolve_name(kinds()[kind].driver)
    methods = [name for name in vars(Backend) if not name.startswith("_")]
    assert "generate" in methods
    assert [name for name in methods if getattr(backend, name, None) in (None, getattr(Backend, name))] == []


def test_a_ray_job_is_sent_the_keys_of_every_kind():
    script = (ROOT / "deploy/submit.sh").read_text()
    assert [name for name in key_variables() if f'"{name}"' not in script] == []


def test_another_kinds_own_key_is_refused_with_the_kinds_that_have_it():
    with pytest.raises(ConfigError, match=r"engine\.seeds: .*not for this kind.*set engine\.kind to sglang"):
        load_config("demo", ["engine.seeds=false"])
