"""SGLang's own parser and model config judge the command lines that engines on GPUs would get."""

import json
import os
import subprocess

import numpy as np
import pytest

from rollout_service.config.engines import sglang
from tests.support.commands import YARN, model_with, started
from tests.support.contract import running
from tests.support.routing_engine import LAYOUT
from tests.support.words import CONTEXT

PARSER = """
import argparse, json, os, sys
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
"""
READ = """
from sglang.srt.configs.model_config import ModelConfig
def read(arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    flags = parser.parse_args(arguments)
    overrides = flags.json_model_override_args
    model = ModelConfig(flags.model_path, context_length=flags.context_length, model_override_args=overrides)
    sizes = [flags.tp_size, flags.dp_size, flags.pp_size]
    return {"sizes": sizes, "context": model.context_len, "rope": model.hf_config.rope_parameters["rope_type"]}
print(json.dumps([read(*case) for case in json.load(sys.stdin)]))
"""
SPELLINGS = """
options = parser._option_string_actions
starts = {option[:end] for option in options for end in range(3, len(option) + 1)}
matches = {start: [start] if start in options else [o for o in options if o.startswith(start)] for start in starts}
print(json.dumps({s: [options[found[0]].dest, s in options] for s, found in matches.items() if len(found) == 1}))
"""


@pytest.fixture
def ask(sglang_version):
    def ask(code, cases=None):
        command = [os.environ["ROLLOUT_SGLANG_PYTHON"], "-c", PARSER + code]
        return json.loads(subprocess.check_output(command, input=json.dumps(cases), text=True).splitlines()[-1])

    return ask


def test_each_spelling_of_a_flag_is_read_as_sglang_does_or_refused_and_no_whole_name_is_refused(ask):
    ours = {"tp_size", "dp_size", "pp_size", "attn_dp_size", "nnodes", "context_length", "json_model_override_args"}
    ours |= {"base_gpu_id", "gpu_id_step", "quantization", "enable_symm_mem", "speculative_algorithm"}
    theirs = {spelling: found for spelling, found in ask(SPELLINGS).items() if not spelling.endswith("-")}
    assert ours <= {name for name, _ in theirs.values()}
    for spelling, (name, is_whole) in theirs.items():
        try:
            [read] = sglang.named_flags({spelling: 1})
        except ValueError:
            assert not is_whole, spelling
        else:
            assert read == name or ours.isdisjoint({read, name}), spelling


def test_sglang_gets_the_sizes_and_the_context_that_we_count_on(ask, tmp_path):
    override = {"json_model_override_args": {"rope_scaling": YARN}}
    old_yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    cases = [
        ({}, 4, {"data_parallel_size": 2}, [2, 2, 1], 4096, "default"),
        ({}, 8, {"dp": 2, "pp": 2}, [2, 2, 2], 4096, "default"),
        ({}, 8, {"attn_dp_size": 4}, [8, 1, 1], 4096, "default"),
        ({}, None, {"tensor-parallel-size": 2, "context_length": "2k"}, [2, 1, 1], 2000, "default"),
        ({"rope_scaling": YARN}, 1, {}, [1, 1, 1], 16384, "yarn"),
        ({"rope_parameters": YARN}, 1, {"context_length": 8192}, [1, 1, 1], 8192, "yarn"),
        ({}, 1, override, [1, 1, 1], 16384, "yarn"),
        # Under its old key, the type loses to the default that it is merged with.
        ({}, 1, {"json_model_override_args": {"rope_scaling": old_yarn}}, [1, 1, 1], 4096, "default"),
    ]
    lines = [
        started(tmp_path, model_with(tmp_path / str(index), **config), gpus_per_replica=gpus, args=args)[:2]
        for index, (config, gpus, args, *_) in enumerate(cases)
    ]
    assert [tuple(answer.values()) for answer in ask(READ, lines)] == [case[3:] for case in cases]


def test_sglang_reads_the_flags_that_replace_its_gpu_defaults_and_has_those_that_we_refuse(ask, tmp_path):
    args = {"speculative_algorithm": "NGRAM"}
    line, *_ = started(tmp_path, model_with(tmp_path / "model"), experts=LAYOUT, args=args)
    flags = ask("print(json.dumps(vars(parser.parse_args(json.load(sys.stdin))), default=str))", line)
    assert (flags["moe_runner_backend"], flags["max_running_requests"]) == ("triton", 512)
    assert {*sglang._ACCEPT_THRESHOLDS, *sglang._OUTSIDE_CACHES} <= set(flags)
    assert sglang.why_wrong_samples(flags, draws=True, routed_experts=True) is None


async def test_the_server_takes_a_prompt_that_only_yarn_makes_room_for(engine, tiny_model, tmp_path):
    yarn = YARN | {"original_max_position_embeddings": CONTEXT}
    settings = engine | {"args": {"json_model_override_args": {"rope_scaling": yarn}}}
    async with running(tiny_model, settings, tmp_path) as rig:
        assert (await rig.engine.connect()).context == 4 * CONTEXT - 6
        assert len((await rig.sample(prompt=np.full(2 * CONTEXT, 5, np.int32), max_new_tokens=1)).ids) == 1
