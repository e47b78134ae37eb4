"""The Ray that a service starts by itself."""

import contextlib
import ipaddress
import signal

import psutil

from tests.support import fake_engine
from tests.support.services import Service, eventually, title_of


def test_two_runs_share_a_host_stay_on_loopback_and_leave_no_process(tmp_path, tiny_model):
    engine = {"kind": "sglang", "python": fake_engine.interpreter(tmp_path)}
    with (
        Service(tmp_path / "a", tiny_model, engine=engine) as a,
        Service(tmp_path / "b", tiny_model, engine=engine) as b,
    ):
        for service in (a, b):
            assert len(service.connect().batch(0).groups) == 4
        processes = {service: service.processes() for service in (a, b)}
        sockets = []
        for process in processes[a]:
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets += process.net_connections()
        addresses = [ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end]
        assert len(addresses) > 10
        assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)

        a.process.kill()
        eventually(lambda: not any(map(title_of, processes[a])))
        client = b.connect()
        client.update_weights(tiny_model, version=1)
        assert len(client.batch(2).groups) == 4
        b.process.send_signal(signal.SIGINT)
        assert b.process.wait(60) == 0
        eventually(lambda: not any(map(title_of, processes[b])))
        assert "Traceback" not in b.output


def test_one_gpu_more_than_exists_is_an_error_not_a_wait(tmp_path, tiny_model):
    service = Service(tmp_path, tiny_model, {"CUDA_VISIBLE_DEVICES": ""}, engine={"gpus_per_replica": 1}).start()
    assert service.process.wait(120) == 1
    assert "need 1 GPUs, but the cluster has 0" in service.output
