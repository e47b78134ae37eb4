"""Joins the cluster at RAY_ADDRESS as a node that claims two GPUs. `ray start` cannot join one on loopback alone."""

import os
import signal

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    ports = dict.fromkeys(("min_worker_port", "max_worker_port", "dashboard_agent_listen_port"), 0)
    sizes = {"num_cpus": 1, "num_gpus": 2, "object_store_memory": 150 * 2**20}
    node = Node(RayParams(gcs_address=os.environ["RAY_ADDRESS"], node_ip_address="127.0.0.1", **ports, **sizes))
    print("Ray runtime started", flush=True)
    signal.pause()
