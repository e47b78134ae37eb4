"""The Ray that a service starts by itself."""

import contextlib
import ipaddress
import signal

import psutil

from tests.support import fake_engine
from tests.support.chaos import signal_all
from tests.support.services import Service, attached, eventually, title_of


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


def test_sigterm_to_every_process_at_once_is_a_clean_stop(tmp_path, tiny_model, fake):
    with Service(tmp_path, tiny_model, engine=attached(fake)) as service:
        service.connect().batch(0)
        signal_all([psutil.Process(service.process.pid), *service.processes()], signal.SIGTERM)
        assert service.process.wait(120) == 0, service.output
    assert "Stopped. Running again resumes." in service.output
    eventually(lambda: not service.processes())


def test_a_ray_that_fails_to_start_is_tried_again_and_a_missing_gpu_is_an_error_not_a_wait(tmp_path, tiny_model):
    service = Service(tmp_path, tiny_model, {"CUDA_VISIBLE_DEVICES": ""}, engine={"gpus_per_replica": 1}).start()
    [raylet] = eventually(lambda: service.processes("raylet/raylet"), every=0.01)
    raylet.suspend()  # as a machine does that has no time for it
    assert service.process.wait(180) == 1
    assert "Ray did not start, and is tried again" in service.output
    eventually(lambda: not service.processes())
    assert "need 1 GPUs, but the cluster has 0" in service.output
