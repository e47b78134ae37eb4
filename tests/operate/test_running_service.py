from tests.support.fake_engine import FakeEngine, marked_checkpoint
from tests.support.services import eventually


def test_engines_are_added_and_drained_while_the_run_goes_on(service_of, fake, tiny_model, tmp_path):
    with FakeEngine(tiny_model) as other, service_of(batch={"max_staleness": 0}) as service:
        client = service.connect()
        client.batch(0)
        assert "last" in service.command("drain-engine", 0)[1]
        assert "already" in service.command("add-engine", fake.url)[1]
        fake.model.step_seconds = 0.3
        client.update_weights(marked_checkpoint(tiny_model, tmp_path / "1", 1), version=1)
        assert service.command("add-engine", other.url)[0] == 0
        eventually(lambda: service.health()["engines"] == ["serving"] * 2)
        code, output = service.command("drain-engine", 0)
        assert (code, "Engine 0 is drained" in output) == (0, True)
        sent = len(fake.requests)
        client.batch(1)
        client.update_weights(marked_checkpoint(tiny_model, tmp_path / "2", 2), version=2)
        assert {float(p) for sample in client.batch(2).samples for p in sample.logprobs} == {-2.5}
        assert (len(fake.requests), client.status().groups["failed"], service.health()["status"]) == (sent, 0, "ok")
        code, output = service.command("status")
        assert (code, "Engine 0: drained" in output, "Acceptance rate" in output) == (0, True, True)


def test_status_shows_a_failure_and_keeps_escape_codes_out_of_the_terminal(service_of):
    code = r"def parity(completion): raise ValueError('\x1b[2J')"
    with service_of(code=code, http={"linger_seconds": 600}) as service:
        eventually(lambda: service.health()["status"] == "failed")
        code, output = service.command("status")
    assert (code, "ResubmissionBudgetExceeded" in output, r"\x1b[2J" in output) == (1, True, True)
    assert "\x1b[2J" not in output + service.output
    assert "ServiceUnavailable" in service.command("status")[1]
