"""Real services, started through the command line, and a Ray for them to share."""

import contextlib
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

import rollout_service
from rollout_service.client.token_files import token_at
from rollout_service.usercode import lifeline

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
MARK = "ROLLOUT_TEST_MARK"  # every process of a service inherits it
PARITY = """
def parity(response_ids):
    return float(response_ids[0] % 2)
"""


def free_port():
    while True:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := 20000 + secrets.randbelow(12000)))
            return port


def eventually(condition, seconds=120, every=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(every)
    return result


def settings_in(folder, model, rows=200, code=PARITY, **changes):
    """A config with its files. Sections in `changes` are merged into the defaults."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "mine.py").write_text(code)
    prompts = [f"w{row % 600} w{row // 600}" for row in range(rows)] if isinstance(rows, int) else rows
    lines = (json.dumps({"prompt": prompt, "answer": "w1", "row": row}) for row, prompt in enumerate(prompts))
    (folder / "train.jsonl").write_text("\n".join(lines))
    settings = {
        "model": str(model),
        "engine": {"gpu_wait_seconds": 0},  # the shared Ray will get no GPU
        "prompts": [{"path": str(folder / "train.jsonl")}],
        "sampling": {"max_new_tokens": 8},
        "rewards": [{"function": f"{folder}/mine.py:parity"}],
        "filters": ["nonzero_std"],
        "batch": {"groups": 4, "group_size": 4, "max_staleness": 1},
        "http": {"port": free_port(), "linger_seconds": 1},
        "run_dir": str(folder / "run"),
    }
    for key, value in changes.items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    (folder / "config.yaml").write_text(json.dumps(settings))
    return settings


def attached(*fakes):
    return {"kind": "sglang", "urls": [fake.url for fake in fakes]}


class Service:
    def __init__(self, folder, model, env=None, **changes):
        self.folder, self.settings = folder, settings_in(folder, model, **changes)
        self.url, self.mark = f"http://127.0.0.1:{self.settings['http']['port']}", uuid.uuid4().hex
        self.env, self.process = {**os.environ, **(env or {}), MARK: self.mark}, None

    def start(self, *arguments):
        with (self.folder / "output.log").open("a") as log:
            command = [BIN / "rollout-service", "run", self.folder / "config.yaml", *map(str, arguments)]
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        return self

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def __enter__(self):
        return self if self.process else self.start()

    def __exit__(self, failure, *_):
        self.stop()
        if failure:
            print(self.output[-4000:])

    @property
    def output(self):
        return (self.folder / "output.log").read_text()

    def command(self, name, *arguments):
        """One of the commands that take the service's address."""
        words = [BIN / "rollout-service", name, self.url, *map(str, arguments)]
        result = subprocess.run(words, env=self.env, capture_output=True, text=True, timeout=120)
        return result.returncode, result.stdout + result.stderr

    def connect(self, **options):
        return rollout_service.connect(self.url, timeout=300, **options)

    @property
    def token(self):
        """The one that it has made, while it runs."""
        return token_at(("127.0.0.1", self.settings["http"]["port"]), "127.0.0.1")

    @property
    def link(self):
        """The last one that it has printed."""
        return re.findall(r"Serving on (\S+)", self.output)[-1]

    def request(self, route, body=None, *, stranger=False):
        headers = {"Content-Type": "application/json"} | ({} if stranger else {"Authorization": f"Bearer {self.token}"})
        request = urllib.request.Request(self.url + route, body, headers)
        try:
            with urllib.request.urlopen(request, timeout=30) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def health(self):
        try:
            status, body = self.request("/health")
        except OSError:
            return {"status": None, "activity": None}
        return json.loads(body) | {"code": status}

    def metrics(self):
        families = text_string_to_metric_families(self.request("/metrics", stranger=True)[1].decode())
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    def processes(self, title=""):
        """Its own, found by ancestry or by the mark, so also those that have lost their parent."""
        found = []
        with contextlib.suppress(psutil.Error):
            found += psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found += [process] * (process.environ().get(MARK) == self.mark)
        return [
            process for process in dict.fromkeys(found) if title in (title_of(process) or "\0") and title_of(process)
        ]


def title_of(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline()).strip()
    return ""


@contextlib.contextmanager
def ray_head(*options):
    """Yields the variables with which a service joins it, and the address of its jobs API."""
    port, jobs = free_port(), free_port()
    shared = {
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    ports = f"--port={port}", f"--dashboard-port={jobs}", f"--ray-client-server-port={free_port()}"
    others = f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"
    with ray_node(shared, BIN / "ray", "start", "--head", "--block", "--temp-dir={home}", *ports, *others, *options):
        yield shared | {"RAY_ADDRESS": f"127.0.0.1:{port}"}, f"http://127.0.0.1:{jobs}"


@contextlib.contextmanager
def ray_node(variables, *words):
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        command = [str(word).format(home=home) for word in words]
        with Path(home, "node.log").open("w") as log:
            environment = os.environ | variables | {"HOME": home, "PATH": f"{BIN}:{os.environ['PATH']}"}
            node = lifeline.spawn(command, environment, log.fileno(), log.fileno())
        try:
            eventually(lambda: "Ray runtime started" in Path(home, "node.log").read_text() or node.poll() is not None)
            assert node.poll() is None, Path(home, "node.log").read_text()
            yield node
        finally:
            node.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                node.wait(20)
            lifeline.kill(node)
