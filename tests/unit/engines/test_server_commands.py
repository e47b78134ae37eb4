"""The command line and the environment that reach an engine's interpreter."""

import sys
from dataclasses import replace

import pytest

from rollout_service.engines.server_process import ServerCommand, ServerProcess
from tests.support.commands import YARN, model_with, started
from tests.support.contract import engine_of
from tests.support.services import eventually

NCCL = {"NCCL_CUMEM_ENABLE": "0", "TORCH_DIST_USE_NCCL2": "0", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
LONGER = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"


@pytest.fixture
def start(tmp_path, monkeypatch):
    for name in (*NCCL, LONGER):
        monkeypatch.delenv(name, raising=False)
    return lambda config=None, **settings: started(tmp_path, model_with(tmp_path, **config or {}), **settings)


def values(arguments, flag):
    return [arguments[at + 1] for at, word in enumerate(arguments) if word == flag]


@pytest.mark.parametrize(
    ("gpus", "args", "tp"),
    [
        (4, {}, ["4"]),
        (4, {"data_parallel_size": 2}, ["2"]),
        (4, {"dp": 2, "pipeline-parallel-size": 2}, []),
        (4, {"dp_size": 2, "enable_dp_attention": True}, ["4"]),
        (None, {"attn_dp_size": 2}, ["2"]),
        (None, {"tensor_parallel_size": 2}, ["2"]),
        (0.5, {}, []),
    ],
)
def test_tensor_parallelism_takes_the_gpus_that_are_left(start, gpus, args, tp):
    arguments, _, _ = start(gpus_per_replica=gpus, args=args)
    assert values(arguments, "--tp-size") == tp


@pytest.mark.parametrize("kind", ["sglang", "transformers"])
def test_engines_that_join_a_broadcast_get_the_nccl_settings(start, monkeypatch, kind):
    assert not NCCL.keys() & start(kind=kind, gpus=0)[1].keys()
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun sets it
    _, environment, process = start(kind=kind)
    assert NCCL.items() <= environment.items()
    assert NCCL.items() <= process.environment.items()
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "1")
    assert start(kind=kind)[1]["NCCL_CUMEM_ENABLE"] == "1"


def test_symmetric_memory_shows_in_the_environment_and_other_kinds_are_left_alone(start):
    assert start(args={"enable_symm_mem": True})[2].environment["NCCL_CUMEM_ENABLE"] == "1"
    assert not NCCL.keys() & start(kind="sglang_diffusion")[1].keys()


def test_an_engine_is_no_rank_of_the_trainer(start, monkeypatch):
    launcher = {"RANK", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "ACCELERATE_USE_FSDP", "SLURM_PROCID", "PMI_RANK"}
    launcher.add("OMP_NUM_THREADS")
    others = {"SLURM_JOB_ID", "NCCL_SOCKET_IFNAME", "RANKER_URL"}
    for name in launcher | others:
        monkeypatch.setenv(name, "1")
    assert start()[1].keys() & (launcher | others) == others


def test_only_our_own_interpreter_gets_our_import_path(start, monkeypatch, tmp_path):
    def inherits(python):
        spec = replace(engine_of("m", {"python": python}, tmp_path).spec, gpus=1)
        process = ServerProcess(ServerCommand(module="this", port=0, flags={}), spec, tmp_path / "log")
        process.kill()
        return process.environment.keys() & {"PYTHONPATH", "PYTHONHOME"}

    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONHOME", sys.base_prefix)
    (tmp_path / "python").symlink_to(sys.executable)  # as in another virtual environment
    assert inherits(None) == inherits(sys.executable) == {"PYTHONPATH", "PYTHONHOME"}
    assert inherits(str(tmp_path / "python")) == set()


@pytest.mark.parametrize(
    ("scaling", "args", "context", "allowed"),
    [
        (None, {}, [], False),
        (YARN, {}, ["16384"], True),
        (None, {"json_model_override_args": {"rope_scaling": YARN}, "context_length": "8Ki"}, ["8192"], True),
        (YARN, {"context_length": 2048}, ["2048"], False),
        (YARN, {"context_length": 16385}, ["16385"], False),
    ],
)
def test_sglang_is_allowed_the_context_that_yarn_gives_and_no_more(start, scaling, args, context, allowed):
    arguments, environment, _ = start({"rope_scaling": scaling}, args=args)
    assert (values(arguments, "--context-length"), LONGER in environment) == (context, allowed)


def test_a_command_may_find_the_cause_of_an_exit_above_the_quoted_lines(tmp_path):
    command = ServerCommand(module="this", port=0, flags={}, diagnose=lambda log: f"Cause: {log.splitlines()[0]}")
    process = ServerProcess(command, engine_of("m", {}, tmp_path).spec, tmp_path / "log")
    eventually(lambda: process.exit_code is not None)
    report = process.exit_report()
    assert (report.count("The Zen of Python"), report.endswith("Cause: The Zen of Python, by Tim Peters")) == (1, True)


def test_the_report_of_an_exit_has_both_ends_of_a_long_line(tmp_path):
    (tmp_path / "dies.py").write_text("raise MemoryError('x' * 5000 + ' Try less.')")
    command = ServerCommand(module="dies", port=0, flags={}, environment={"PYTHONPATH": str(tmp_path)})
    process = ServerProcess(command, engine_of("m", {}, tmp_path).spec, tmp_path / "log")
    eventually(lambda: process.exit_code is not None)
    last = process.exit_report().splitlines()[-1]
    assert (last[:14], last[-11:], len(last) < 1000) == ("MemoryError: x", "x Try less.", True)
