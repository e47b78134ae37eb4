import pytest

from rollout_service.config.prompts import PromptsConfig
from rollout_service.prompts.table import load_table
from rollout_service.wire import decode_row


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, needs_answer=True, **settings):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        table = load_table([PromptsConfig(path=tmp_path / name, **settings)], lambda _: needs_answer, tmp_path)
        return [decode_row(table.row(row)) for row in range(len(table))]

    return read
