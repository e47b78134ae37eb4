"""A group's row and prompt are stored and sent once."""

import copy
import json
import pickle

from rollout_service import wire
from rollout_service.protocol import Page

ROW_BYTES, PROMPT = 200_000, " w5" * 900
CODE = "def parity(metadata, prompt):\n    return float(metadata['tests'][:4] == prompt.split()[0])"


def test_rows_and_prompts_travel_once_and_every_rank_can_read_them(service_of):
    service = service_of(code=CODE, filters=[], batch={"max_staleness": None, "max_queued_bytes": "2MB"})
    rows = (
        {"prompt": f"w{row}{PROMPT}", "answer": row, "tests": f"w{row}" * (ROW_BYTES // 4)} for row in range(100, 120)
    )
    (service.folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with service, service.connect() as client:
        whole = {group.group_id: group for group in client.batch(0).groups}
        assert {sample.reward for group in whole.values() for sample in group.samples} == {1}
        assert {len(sample.prompt_ids) for group in whole.values() for sample in group.samples} == {904}
        client.batch(1)
        assert 8 * ROW_BYTES < service.metrics()["rollout_queued_bytes",] < 8 * (ROW_BYTES + len(PROMPT) + 2 * 4 * 904)

        compact, plain = (service.request(f"/v1/batch?step=0&world_size=2&compact={c}")[1] for c in ("true", "false"))
        assert len(compact) < ROW_BYTES / 5
        for group in wire.decode(plain, Page).groups:  # as the first release's client reads it
            assert json.loads(group.row)["answer"] == whole[group.group_id].answer
            for sample in group.samples:
                assert (
                    wire.decode(sample, dict)["prompt_ids"].tolist()
                    == whole[group.group_id].samples[0].prompt_ids.tolist()
                )

        shares = [client.batch(0, rank=rank, world_size=16).groups[0] for rank in range(16)]
        client.ack(0)
        client.close()
        for group in [pickle.loads(pickle.dumps(shares[0])), copy.copy(shares[1]), copy.deepcopy(shares[2]), *shares]:
            expected = whole[group.group_id]
            assert (group.prompt, group.answer, group.metadata) == (expected.prompt, expected.answer, expected.metadata)
        assert [service.request(f"/v1/row?prompt_id={name}")[0] for name in ("train:20", "train:21", "x", "")] == [
            200,
            400,
            400,
            400,
        ]
