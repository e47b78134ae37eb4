"""The environment variables that processes inherit: a Ray job's secrets, a launcher's ranks, and proxies."""

import contextlib
import ipaddress
import json
import os
import sys
import urllib.parse
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from rollout_service.errors import ConfigError

PAD_VARIABLE = "_ROLLOUT_SERVICE_PAD"
IMPORT_PATH_VARIABLE = "_ROLLOUT_SERVICE_IMPORT_PATH"  # the sys.path of a program that calls `launch`
_SEALED = "rollout_job_secrets/sealed"  # in `py_modules`, whose folders Ray puts on the import path of every process
# The variables by which torchrun, accelerate, Slurm and MPI make a process one of a trainer's ranks.
_NAMES = {
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "CROSS_RANK", "ROLE_RANK", "ROLE_NAME"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE", "LOCAL_SIZE", "CROSS_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "FORK_LAUNCHED", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # Slurm's other variables describe the job, which the child is a part of.
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE"),
}
_PREFIXES = (
    *("TORCHELASTIC_", "PET_"),
    *("ACCELERATE_", "FSDP_", "MEGATRON_LM_", "PARALLELISM_CONFIG_"),
    *("SLURM_NTASKS", "SLURM_STEP"),
    *("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_"),
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def unseal() -> None:
    """Sets the variables that `deploy/submit.sh` has sent with this Ray job, if there are any.

    Ray lists a job's variables, and writes them to its logs. So the script sends them in a file that is encrypted with
    a one-time pad, and the job's variable holds only the pad.
    """
    if not (pad := os.environ.pop(PAD_VARIABLE, None)):
        return
    file = next((Path(folder, _SEALED) for folder in sys.path if Path(folder, _SEALED).is_file()), None)
    if not file:
        raise ConfigError(f"{PAD_VARIABLE} is set, but Ray has not brought {_SEALED}. Submit with deploy/submit.sh.")
    plain = bytes(a ^ b for a, b in zip(file.read_bytes(), bytes.fromhex(pad), strict=True))
    os.environ.update(json.loads(plain))


def without_launcher(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment for a child that is no rank of the trainer.

    With torchrun's variables it would act as one, and wait for ever for a store that it should have started itself.
    """
    kept = {name: value for name, value in environment.items() if name not in _NAMES and not name.startswith(_PREFIXES)}
    if "TORCHELASTIC_RUN_ID" in environment and kept.get("OMP_NUM_THREADS") == "1":
        del kept["OMP_NUM_THREADS"]  # torchrun's default, for its own ranks
    return kept


def proxy_for(url: str) -> str | None:
    """Returns the proxy in `HTTPS_PROXY` or `HTTP_PROXY`, or None for loopback and for what `NO_PROXY` names."""
    parts = urllib.parse.urlsplit(url)
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(parts.scheme)
    host = (parts.hostname or "").rstrip(".")
    if not proxy or host.rpartition(".")[2] == "localhost" or _is_exempt_address(host, proxies.get("no", "")):
        return None
    if urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def exempt_loopback() -> None:
    """Adds loopback to `NO_PROXY`, since the HTTP clients of engines and of users' code would proxy that too."""
    proxies = urllib.request.getproxies_environment()
    exempt = proxies.pop("no", "")
    if proxies and exempt != "*":
        hosts = dict.fromkeys(filter(None, [*exempt.split(","), *_LOOPBACK]))
        os.environ.update(dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(hosts)))


def _is_exempt_address(host: str, exempt: str) -> bool:
    """Whether the host is an address of this machine, or lies in a listed network such as 10.0.0.0/8."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    for entry in exempt.split(","):
        with contextlib.suppress(ValueError):  # it is a name
            if address in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return address.is_loopback or address.is_unspecified
