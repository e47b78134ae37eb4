"""A module run as the ranks of one gloo group, which meet in a file."""

import os
import socket
import subprocess
import sys
import tempfile

from tests.support.services import ROOT


def run_ranks(module, count, *arguments):
    """Returns what each rank printed. The module calls `join` first."""
    with tempfile.TemporaryDirectory() as folder:
        shared = {"WORLD_SIZE": str(count), "MEET_IN": f"file://{folder}/store", "PYTHONPATH": str(ROOT)}
        shared |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", module, *map(str, arguments)]
        ranks = [
            subprocess.Popen(command, env=os.environ | shared | {"RANK": str(rank)}, stdout=subprocess.PIPE, text=True)
            for rank in range(count)
        ]
        try:
            outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * count, outputs
    return outputs


def join():
    from torch import distributed

    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    distributed.init_process_group("gloo", os.environ["MEET_IN"], rank=rank, world_size=count)
    return rank
