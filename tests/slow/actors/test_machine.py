"""Whole services on a machine that runs short."""

import os
import shutil
import subprocess

from tests.support.services import BIN, Service, attached, eventually

AGENT = """
import asyncio, json, urllib.parse, urllib.request

def solve(base_url, api_key, prompt):
    body = json.dumps({"model": "any", "messages": [{"role": "user", "content": prompt}]}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
    with urllib.request.urlopen(request):
        return 1.0

async def lingering(base_url, api_key, prompt):
    # It keeps two connections open while its tools work, as an SDK's pool does.
    held = [await asyncio.open_connection("127.0.0.1", urllib.parse.urlsplit(base_url).port) for _ in range(2)]
    try:
        await asyncio.to_thread(solve, base_url, api_key, prompt)
        await asyncio.sleep(6)
        return 1.0
    finally:
        for _, writer in held:
            writer.close()

def broken(base_url, api_key, prompt):
    solve(base_url, api_key, prompt)
    raise KeyError("a bug")
"""


def service_with(name, fake, folder, model, processes=None, **changes):
    agent = {"function": f"{folder}/mine.py:{name}", "processes": processes}
    return Service(folder, model, code=AGENT, agent=agent, engine=attached(fake), rewards=[], filters=[], **changes)


def export(service, limit):
    words = [BIN / "rollout-service", "run", service.folder / "config.yaml", "--batches", "1"]
    command = ["sh", "-c", f'ulimit -n {limit}; exec "$@"', "sh", *words]
    return subprocess.run(command, env=service.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_640_episodes_under_a_hard_limit_of_1024_files(fake, tiny_model, tmp_path):
    batch = {"groups": 80, "group_size": 8}
    done = export(service_with("lingering", fake, tmp_path, tiny_model, processes=1, batch=batch), 1024)
    assert "The limit is 1024 open files" in done.stdout
    assert done.returncode == 0, done.stdout
    assert "Batch 0: 80 groups accepted; acceptance rate 100%; reward 1.00 before" in done.stdout


def test_an_export_of_broken_episodes_fails(fake, tiny_model, tmp_path):
    done = export(service_with("broken", fake, tmp_path, tiny_model), 1024)
    assert (done.returncode, "all errored" in done.stdout) == (1, True), done.stdout


def test_a_run_outlives_the_cleaning_of_its_temporary_folder(cluster, fake, tiny_model, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    variables = cluster | {"TMPDIR": str(temporary)}
    settings = {"evaluations": [{"path": str(tmp_path / "train.jsonl"), "limit": 2}], "batch": {"max_staleness": 2}}
    with Service(tmp_path, tiny_model, variables, engine=attached(fake), **settings) as service:
        client = service.connect()
        client.batch(0)
        shutil.rmtree(temporary)
        assert client.evaluate().prompts == 2
        assert b"w0 w0" in service.request("/v1/row?prompt_id=train:1")[1]
        (tmp_path / "more.jsonl").write_text('{"prompt": "w5", "answer": "w1"}')
        assert client.add_rows(tmp_path / "more.jsonl") == ["train:201"]
        assert len(client.batch(2).groups) == 4
    eventually(lambda: not [name for name in os.listdir(tmp_path / "run") if name.startswith(".prompt")])
