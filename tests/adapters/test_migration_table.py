"""Every name in the migration page's table exists, here and in the framework of its column."""

import dataclasses
import importlib.util
import re
from pathlib import Path

import pytest
import trl
import yaml

from rollout_service import Client
from rollout_service.config.advice import keys_at
from tests.support.services import ROOT


def source_of(package, file):
    """Importing these would need a GPU's packages."""
    return Path(importlib.util.find_spec(package).origin).parent / file


def is_ours(name):
    if name.startswith("--"):
        return False
    *section, key = (int(part) if part.isdecimal() else part for part in name.split("."))
    return key in keys_at((*section, "sglang") if section == ["engine"] else tuple(section)) or hasattr(Client, name)


def is_miless(name):
    return not name.startswith("--") or f'"{name}"' in source_of("miles", "utils/arguments.py").read_text()


def is_verls(name):
    node = yaml.safe_load(source_of("verl", "trainer/config/_generated_ppo_trainer.yaml").read_text())
    for key in name.split("."):
        if key not in node:
            return False
        node = node[key]
    return True


def is_trls(name):
    known = {field.name for field in dataclasses.fields(trl.GRPOConfig)}
    return name in {*known, *trl.GRPOTrainer.__init__.__code__.co_varnames, "messages"}


@pytest.mark.parametrize(("column", "exists"), list(enumerate([is_ours, is_miless, is_verls, is_trls])))
def test_each_name_exists(column, exists):
    rows = [line for line in (ROOT / "docs/migrating.md").read_text().splitlines() if line.startswith("| ")][1:]
    cells = " ".join(row.split("|")[column + 1] for row in rows)
    names = re.findall(r"`([^`]+)`", cells.replace("`answer_field`", "`prompts.0.answer_field`"))
    assert len(names) > 10
    assert not exists("--no.such_name")
    assert [name for name in names if not exists(name)] == []
