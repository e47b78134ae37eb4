"""What `selftest` decides with no service: refusals, its changed weights, its choice of a GPU, and its deadline."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from rollout_service import ConfigError
from rollout_service.cli.main import main
from rollout_service.cli.selftest import machine, reference
from rollout_service.cli.selftest.machine import version_lines
from rollout_service.cli.selftest.reference import Reference
from rollout_service.cli.selftest.report import CheckFailed, CheckSkipped
from rollout_service.cli.selftest.trial import trial_config
from rollout_service.weights.format.checkpoints import LanguageModelChecker
from tests.support import families, vision_models


def reference_of(model, folder, *overrides):
    return Reference(trial_config(None, [f"model={model}", *overrides], folder), folder)


def test_attached_servers_are_refused_with_no_config_file(fake, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rollout-service", "selftest", "engine.kind=sglang", f"engine.urls={fake.url}"])
    assert main() == 2
    assert "engine.urls: selftest would overwrite" in capsys.readouterr().err
    assert (fake.requests, fake.label) == ([], "default")


def test_an_engine_that_makes_tensors_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="makes none"):
        trial_config(None, ["engine.kind=sglang_diffusion"], tmp_path)


def test_the_versions_name_the_engines_interpreter_and_no_value_of_its_flags(tiny_model, tmp_path):
    def lines(python):
        overrides = ["engine.kind=sglang", f"engine.python={python}", "engine.args.ssl_keyfile_password=a-secret"]
        return "\n".join(version_lines(trial_config(None, [f"model={tiny_model}", *overrides], tmp_path)))

    shown = lines(sys.executable)
    assert shown.count(f"torch {torch.__version__.partition('+')[0]}") == 2
    assert ("ssl_keyfile_password" in shown, "a-secret" in shown) == (True, False)
    assert "Engine:  unknown (FileNotFoundError" in lines(tmp_path / "missing")


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_matrix_changes_and_comes_back_exactly(family, tmp_path):
    weights = reference_of(families.published(family, tmp_path / "model"), tmp_path)
    before = {name: parameter.clone() for name, parameter in weights.model.named_parameters()}
    weights.switch()
    same = [name for name, parameter in weights.model.named_parameters() if parameter.equal(before[name])]
    assert [name for name in same if before[name].any()] == []  # scaling leaves a new model's zeros
    weights.switch()
    assert all(parameter.equal(before[name]) for name, parameter in weights.model.named_parameters())


@pytest.mark.parametrize("family", vision_models.VISION_FAMILIES)
def test_a_vision_model_is_changed_and_saved_so_that_the_service_takes_it(family, tmp_path):
    start = vision_models.save_vision_model(tmp_path / "model", family)
    weights = reference_of(start, tmp_path)
    weights.switch()
    checker = LanguageModelChecker(str(start))
    assert checker.check_folder(str(weights.folder())).digest not in ("", checker.starting_digest())


def test_the_reference_has_the_engines_yarn(tiny_model, tmp_path):
    yarn = "{rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 128}}"
    plain = reference_of(tiny_model, tmp_path).model
    scaled = reference_of(tiny_model, tmp_path, "engine.kind=sglang", f"engine.args.json_model_override_args={yarn}")
    ids = torch.arange(5, 25)[None]
    assert (plain(ids).logits - scaled.model(ids).logits).abs().mean() > 0.1


def test_a_model_that_does_not_fit_is_skipped(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(reference.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(CheckSkipped, match="TMPDIR"):
        reference_of(tiny_model, tmp_path).check_disk()
    (tmp_path / "memory.max").write_text("1000\n")
    monkeypatch.setattr(reference, "_CGROUP_LIMIT", tmp_path / "memory.max")
    with pytest.raises(CheckSkipped, match="host memory"):
        reference_of(tiny_model, tmp_path)


def test_a_quantized_checkpoint_is_skipped(tmp_path):
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    with pytest.raises(CheckSkipped, match="quantized"):
        reference_of(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("visible", "allowed", "taken", "spare"),
    [
        ([0, 1, 2, 3], [], [0, 1], 3),  # 2 is another program's
        ([3, 0], [], [3], 1),  # CUDA numbers them as CUDA_VISIBLE_DEVICES does
        ([0, 1, 2, 3], [0, 1], [0], 3),  # 1 is idle, but is the engines'
        ([1], [0], [0], 0),
        ([0, 2], [], [0], None),
        ([], [], [0], None),  # this torch has no CUDA
    ],
)
def test_tensors_are_sent_from_a_free_gpu_that_the_engines_do_not_have(monkeypatch, visible, allowed, taken, spare):
    used = {0: 4, 1: 4, 2: 79000, 3: 500}
    monkeypatch.setattr(machine, "_query", lambda _: [f"{n}, GPU-u{n}, H100, 580, {used[n]}, 81559" for n in used])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=f"u{visible[index]}"))
    engines = machine.EngineGpus(allowed)
    for number in taken:
        used[number] += 600
    assert (engines.taken(), engines.spare()) == ({f"GPU-u{number}": 600 for number in taken}, spare)


def test_a_release_must_free_most_of_the_memory_on_every_gpu():
    assert machine.check_freed({"a": 620}, {"a": 600}) == "20 of 620 MiB freed"  # a tiny model beside its context
    with pytest.raises(CheckFailed, match="60000 of 70000 MiB on b"):  # the KV cache went, and the weights stayed
        machine.check_freed({"a": 70000, "b": 70000}, {"a": 3000, "b": 60000})


def test_a_check_that_hangs_ends_the_process(tmp_path):
    code = (
        "import pathlib, threading; from rollout_service.cli.selftest.report import Report;"
        "Report(pathlib.Path('runs')).run('tensor update', threading.Event().wait, 0.1)"
    )
    command = ["env", f"TMPDIR={tmp_path}", sys.executable, "-c", code]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "FAIL  tensor update: it did not end" in result.stdout) == (1, True)
