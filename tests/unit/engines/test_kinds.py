"""Each kind of engine is complete, and keeps its own words to its own files."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from rollout_service import ConfigError
from rollout_service.config.engines.kinds import key_variables, kinds
from rollout_service.config.loading import load_config
from rollout_service.engines.kinds import engine_class
from rollout_service.engines.tokens.backend import Backend

ROOT = Path(__file__).parents[3]
# For each engine, its name, and a sample of its routes and flags.
WORDS = {
    "sglang": r"sglang|sgl[-_]|pause_generation|_memory_occupation|abort_request\b|meta_info|enable_memory_saver"
    r"|enable_weights_cpu_backup|json_model_override_args|moe_runner_backend|tp_size|speculative_algorithm",
    "vllm": r"vllm|collective_rpc|reset_prefix_cache|logprobs_mode|hf_overrides|max_model_len|enable_sleep_mode",
}
# Where they may appear beside the engine's own folder and config file, and the registry.
ALLOWED = {
    "sglang": (
        "engines/embedded/",  # its server has SGLang's routes
        "trainers/slime",  # slime and Miles bring their own SGLang servers
        "trainers/verl/settings.py",  # it translates verl's settings for each engine
    ),
    "vllm": (
        "trainers/trl/fit.py",  # it refuses TRL's option use_vllm
        "trainers/verl/settings.py",
    ),
}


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


@pytest.mark.parametrize("engine", WORDS)
def test_an_engines_words_stay_in_its_own_files(engine):
    package = ROOT / "rollout_service"
    allowed = (f"engines/{engine}/", f"config/engines/{engine}.py", "config/engines/kinds.py", *ALLOWED[engine])
    sources = {path.relative_to(package).as_posix(): path.read_text() for path in package.rglob("*.py")}
    found = {name: match[0] for name, text in sources.items() if (match := re.search(WORDS[engine], text, re.I))}
    assert f"config/engines/{engine}.py" in found
    assert {name: word for name, word in found.items() if not name.startswith(allowed)} == {}
