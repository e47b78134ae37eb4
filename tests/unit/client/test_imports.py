import subprocess
import sys


def loaded_by(code):
    heavy = "{'ray', 'torch', 'transformers', 'pydantic', 'yaml'}"
    code = f"import sys, rollout_service\n{code}\nprint(*sorted({heavy} & set(sys.modules)))"
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_the_package_loads_no_heavy_library():
    assert loaded_by("") == []


def test_the_built_ins_load_on_first_use():
    assert loaded_by("rollout_service.rewards.exact_match('a', 'a'), rollout_service.filters.pass_rate") == ["pydantic"]


def test_tensors_are_sent_with_only_torch_and_the_clients_own_dependencies():
    absent = ["safetensors", "huggingface_hub", "PIL", "aiohttp", "psutil", "jinja2", "tokenizers"]
    code = f"sys.modules.update(dict.fromkeys({absent}))\nimport rollout_service.weights.send.sender"
    assert loaded_by(code) == ["torch"]


def test_a_service_starts_without_ml_dtypes_which_takes_seconds():
    code = "import sys, rollout_service.cli.run; assert 'ml_dtypes' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
