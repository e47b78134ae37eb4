"""docs/tutorial.md, followed as a reader would, with the real model."""

import filecmp
import os
import re
import subprocess

import pytest

from tests.support.docs import blocks_of
from tests.support.services import BIN

LEAST_RISE = 0.3  # five seeds rose by 0.72 to 0.78


def run(command, folder):
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, f"$ {command}\n{result.stdout}{result.stderr}"
    return result.stdout


def follow(page, folder):
    """Saves each file under the name in its first line, and runs each command. Returns what the commands printed."""
    printed = ""
    for language, code in blocks_of(page):
        if language == "console":
            for command in re.findall(r"^\$ (.*)", code, re.MULTILINE):
                printed += run(command, folder)
        else:
            name = re.match(r"# (\w+\.\w+)\n", code)
            assert name, f"This block is neither commands nor a named file:\n{code}"
            (folder / name[1]).write_text(code)
    return printed


@pytest.mark.timeout(1200)  # it trains a real model, on cores that other tests share
def test_the_tutorial_trains_and_saves_a_better_model(tmp_path):
    printed = follow("tutorial.md", tmp_path)

    assert "Batch 0: 4 groups accepted" in printed
    before, after = map(float, re.findall(r"^held-out reward \w+: (.*)", printed, re.MULTILINE))
    assert after >= before + LEAST_RISE, printed

    # One prompt's answer could be wrong by chance, so it is the weights that show which model was saved.
    saved, evaluated = (tmp_path / folder / "model.safetensors" for folder in ("trained", "checkpoints/5"))
    assert filecmp.cmp(saved, evaluated, shallow=False)
    assert re.search(r"Flight from Miami to Prague. Destination:.+\n$", printed)
