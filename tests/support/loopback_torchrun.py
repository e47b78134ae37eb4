"""The real torchrun, with its store on 127.0.0.1. Left to itself, that listens on every address."""

import os
import socket
import subprocess
import sys

from torch import distributed
from torch.distributed import run

from tests.support.services import ROOT


def torchrun(processes, *words, cwd=ROOT):
    """Returns what the ranks printed."""
    command = [sys.executable, "-m", __name__, f"--nproc-per-node={processes}", *map(str, words)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            printed, _ = launcher.communicate()
        finally:
            launcher.terminate()  # which ends the ranks too, as a kill would not
    assert launcher.returncode == 0, printed
    return printed


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    # torchrun takes a store that its process has on that port already.
    store = distributed.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main(["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1", *sys.argv[1:]])
