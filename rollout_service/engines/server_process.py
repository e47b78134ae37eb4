"""An inference server as a child process: its command line, its environment and its log."""

import collections
import contextlib
import json
import logging.handlers
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from rollout_service.config.schema import EngineConfig
from rollout_service.engines.api import EngineUnusable, Keys
from rollout_service.usercode import lifeline

PYTHON_VARIABLE = "ROLLOUT_SGLANG_PYTHON"
LOG_BYTES = 8 * 2**20
_SGLANG_ON_A_CPU = {
    "device": "cpu",
    "attention-backend": "torch_native",
    "sampling-backend": "pytorch",
    "grammar-backend": "none",
    "disable-overlap-schedule": True,
    "sleep-on-idle": True,
    "max-total-tokens": 16384,
    "max-running-requests": 64,
}


class ServerProcess:
    def __init__(self, config: EngineConfig, model: str, gpus: float, log: Path) -> None:
        port = _free_ports(3 if config.kind == "sglang_diffusion" else 1)
        self.url = f"http://127.0.0.1:{port}"
        key = secrets.token_hex(24)
        self.keys = Keys(None if config.makes_tokens or config.is_sglang else key, key)
        self._last_lines: collections.deque[str] = collections.deque(maxlen=8)
        self._log = log
        command = command_line(config, model, gpus, port)
        self._meeting = Path(tempfile.gettempdir(), f"rollout-engine-{secrets.token_hex(8)}")
        environment = _environment(config, command[0], gpus, self.keys, self._meeting)
        environment["_ROLLOUT_ENGINE_ARGS"] = json.dumps({} if config.is_sglang else config.args)
        self._process = lifeline.spawn(command, environment, subprocess.PIPE, subprocess.STDOUT)
        self._logging = threading.Thread(target=self._copy_output, daemon=True)
        self._logging.start()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def exit_report(self) -> str:
        self.kill()
        self._logging.join(1)
        ending = f"the server {lifeline.how_it_ended(self.exit_code)}. Its log is {self._log}"
        return f"{ending}, and ends:\n{''.join(self._last_lines).rstrip()}" if self._last_lines else ending

    def kill(self) -> None:
        lifeline.kill(self._process)
        self._meeting.unlink(missing_ok=True)

    def _copy_output(self) -> None:
        assert self._process.stdout
        logging.raiseExceptions = False  # a log that cannot be written must not stop the server
        log = logging.handlers.RotatingFileHandler(self._log, maxBytes=LOG_BYTES, backupCount=1, delay=True)
        with contextlib.suppress(OSError):
            self._log.parent.mkdir(parents=True, exist_ok=True)
        for data in self._process.stdout:
            line = self.keys.scrub(data.decode(errors="replace"))
            self._last_lines.append(line[-300:])
            with contextlib.suppress(OSError):
                log.emit(logging.makeLogRecord({"msg": line.rstrip()}))
        log.close()


def command_line(config: EngineConfig, model: str, gpus: float, port: int) -> list[str]:
    options: dict[str, object] = {"model-path": model, "port": port}
    python = config.python or (config.is_sglang and os.environ.get(PYTHON_VARIABLE)) or sys.executable
    given = {key.strip("-").replace("_", "-"): value for key, value in config.args.items()}
    if config.kind == "transformers":
        module = "rollout_service.engines.embedded"
        options |= {"dtype": config.dtype, "device": "cuda" if gpus else "cpu"}
        options |= {"max-running-requests": config.concurrency}
    elif config.kind == "sglang":
        module = "sglang.launch_server"
        parallel = given.keys() & {"tp", "tp-size", "tensor-parallel-size", "dp-size", "pp-size"}
        options |= {"dtype": config.dtype, "host": "127.0.0.1", "log-level-http": "warning"}
        # Its warm-up is a greedy request that may come after ours, and would change what their seeds draw.
        options |= {"skip-server-warmup": True}
        options |= ({} if gpus else _SGLANG_ON_A_CPU) | ({"tp-size": int(gpus)} if gpus > 1 and not parallel else {})
        options |= given
    elif config.kind == "sglang_diffusion":
        module = "sglang.multimodal_gen.runtime.launch_server"
        # It takes port + 1 unasked, and without --strict-ports it would move to another port unseen.
        options |= {
            "host": "127.0.0.1",
            "scheduler-port": port + 2,
            "master-port": _free_ports(1),
            "strict-ports": True,
        }
        options |= ({"num-gpus": max(int(gpus), 1)} if gpus else {"sleep-on-idle": True}) | given
    else:
        module = "rollout_service.engines.custom"
        options |= {"kind": config.kind}
    if not (found := shutil.which(os.path.expanduser(python))):
        raise EngineUnusable(f"engine.python: there is no interpreter {python}")
    return [os.path.abspath(found), "-m", module, *(word for item in options.items() for word in _flag(*item))]


def _flag(name: str, value: object) -> list[str]:
    if value is None or isinstance(value, bool):
        return [f"--{name}"] if value else []
    values = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
    return [f"--{name}", *map(str, values)]


def _environment(config: EngineConfig, python: str, gpus: float, keys: Keys, rendezvous: Path) -> dict[str, str]:
    environment = dict(os.environ)
    environment.pop("SGLANG_RETURN_ORIGINAL_LOGPROB", None)  # it would take the temperature out of the log-probs
    environment.pop("SGLANG_API_KEY", None)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # bytecode makes a restart faster
    environment["SGLANG_ADMIN_API_KEY"] = keys.admin or ""
    environment["PATH"] = os.pathsep.join([os.path.dirname(python), environment.get("PATH", "")])
    environment.setdefault("SGLANG_HOST_IP", "127.0.0.1")  # or SGLang aims a socket at a public address
    if not gpus:
        # Half the cores: OpenMP threads collapse when anything else wants theirs.
        environment["OMP_NUM_THREADS"] = str(max((os.cpu_count() or 1) // 2 // config.replicas, 1))
        environment["TORCHDYNAMO_DISABLE"] = "1"
        environment.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
        # With a file to meet in, torch opens no port on the machine's other addresses.
        environment.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{rendezvous}")
    return environment


def _free_ports(count: int) -> int:
    """The first of a run: below the ephemeral range, which connections take while a model loads, and above Ray's."""
    while True:
        first = 20000 + secrets.randbelow(12000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as probes:
            for port in range(first, first + count):
                probes.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
