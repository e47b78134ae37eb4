import gzip
import json
import shutil

import pytest

from rollout_service import ConfigError
from rollout_service.config.loading import load_config
from rollout_service.config.paths import relocated


def write(folder, *names):
    """Each file has one row, whose prompt is its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        row = json.dumps({"prompt": name, "answer": 1}).encode()
        (folder / name).write_bytes(gzip.compress(row) if name.endswith(".gz") else row)


@pytest.mark.parametrize("path", ["set", "set/*", "set/**/part-*", "s?t"])
def test_shards_are_one_set_in_the_order_of_their_numbers(read, tmp_path, path):
    shards = ["set/part-2.jsonl", "set/part-9.jsonl.gz", "set/part-10.jsonl", "set/year=1/part-0.jsonl"]
    strays = ["README.md", "LICENSE.txt", "_SUCCESS", "dataset_info.json", ".part-2.jsonl.crc", ".cache/part-1.jsonl"]
    write(tmp_path, *reversed(shards), *(f"set/{name}" for name in strays))
    (tmp_path / "set/part-3.csv").touch()
    assert [row.prompt for row in read(path)] == shards


def test_another_file_is_left_out_by_name(read, tmp_path, caplog):
    write(tmp_path, "set/a.jsonl", "set/convert.py")
    assert len(read("set")) == 1
    assert "convert.py" in caplog.text


@pytest.mark.parametrize(
    ("path", "names", "message"),
    [
        ("set/*.csv", ["a.jsonl"], "no file matches this pattern"),
        ("set", ["README.md", "a.dat"], "has no .jsonl.* file, only a.dat"),
        ("set/*.jsonl", ["test-0.jsonl", "train-0.jsonl"], r"several splits.* as in \S+/set/train\*$"),
        ("set", ["train/0.jsonl", "validation/0.jsonl"], r"several splits.* as in \S+/set/train\*$"),
        ("set", ["data.jsonl", "test.jsonl"], r"several splits.* as in \S+/set/data.jsonl\*$"),
        ("set", ["trainset.jsonl", "_heldout.jsonl"], r"several splits.* as in \S+/set/trainset\*$"),
        ("set", ["a.jsonl", "a.jsonl.gz"], "has both a.jsonl and a.jsonl.gz"),
        ("set", ["a.jsonl", "notes.txt"], r"has both a.jsonl and notes.txt.*/set/\*.jsonl$"),
        ("set", ["a.jsonl", "b.jsonl.bz2"], "cannot read b.jsonl.bz2"),
        ("set", ["data-0.arrow", "state.json"], "give its folder as `dataset`"),
    ],
)
def test_what_is_not_one_set_is_refused(read, tmp_path, path, names, message):
    write(tmp_path / "set", *names)
    with pytest.raises(ConfigError, match=message):
        read(path)


def test_a_fault_names_its_shard(read, tmp_path):
    write(tmp_path, "set/a.jsonl")
    (tmp_path / "set/b.jsonl").write_text('{"question": "q"}')
    with pytest.raises(ConfigError, match=r"b\.jsonl, line 1: there is no field 'prompt'"):
        read("set")


@pytest.mark.parametrize(
    ("path", "label"),
    [
        ("math", "math"),
        ("math/*.jsonl", "math"),
        ("math/**/*.jsonl", "math"),
        ("math/train-0*.jsonl", "train"),
        ("math/train-[0-3]*", "train"),
        ("*.jsonl", "prompts"),
        ("a[1].jsonl", "a[1]"),
    ],
)
def test_they_are_found_beside_the_config_and_on_another_node(read, tmp_path, monkeypatch, path, label):
    old = tmp_path / "job [1]"
    write(old, "math/train-00.jsonl", "a[1].jsonl")
    settings = {"model": "m", "prompts": path, "rewards": {"function": "math", "sets": label}}
    (old / "config.yaml").write_text(json.dumps(settings))
    monkeypatch.chdir(tmp_path)
    config = load_config(old / "config.yaml")
    assert (config.prompts[0].path, config.prompts[0].label) == (old / path, label)
    [source] = relocated(config, old, shutil.move(old, tmp_path / "copy")).prompts
    assert (source.label, len(read(source.path))) == (label, 1)
