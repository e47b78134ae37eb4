"""One side of a real NCCL group. It prints what becomes of each broadcast."""

import datetime
import os
import subprocess
import sys
import time

import torch

from rollout_service import WeightsRefused
from rollout_service.protocol import Rendezvous
from rollout_service.weights.send import process_group
from rollout_service.weights.send.process_group import ProcessGroup, RendezvousHost
from tests.gpu.one_gpu import as_another_host

VALUES = 2**26  # far more than NCCL's buffers hold, so the sender needs the receiver


def broadcast(group, tensor):
    try:
        group.broadcast([tensor])
        print("done", flush=True)
    except WeightsRefused:
        print("refused", flush=True)


def receive(name, port, conduct):
    group = ProcessGroup.join(Rendezvous(name=name, address="127.0.0.1", port=int(port), backend="nccl"), 1, 2)
    print("ready", flush=True)
    if conduct != "never_joins":
        tensor = torch.zeros(VALUES, device="cuda")
        group.broadcast([tensor])
        print(tensor.eq(1).all().item(), flush=True)
    if conduct != "dies":
        time.sleep(600)
    os._exit(0)


def send(conduct):
    """Makes a group with a receiver that behaves so."""
    host = RendezvousHost("127.0.0.1", "nccl")
    command = [sys.executable, "-m", __spec__.name, host.rendezvous.name, str(host.rendezvous.port), conduct]
    with subprocess.Popen(command, env=os.environ | as_another_host(), stdout=subprocess.PIPE, text=True) as receiver:
        try:
            assert receiver.stdout.readline() == "ready\n"
            process_group.TIMEOUT = datetime.timedelta(seconds=20)
            group = ProcessGroup(host.store, host.rendezvous, rank=0, world_size=2)
            tensor = torch.ones(VALUES, device="cuda")
            broadcast(group, tensor)
            if conduct != "never_joins":
                assert receiver.stdout.readline() == "True\n"
            if conduct in ("stalls", "dies"):
                broadcast(group, tensor)
            group.abort()
        finally:
            receiver.kill()


if __name__ == "__main__":
    if len(sys.argv) == 2:
        send(sys.argv[1])
        send("receives")
    else:
        receive(*sys.argv[1:])
