"""All that the core knows of a prompt set. It never sees a prompt."""

from collections.abc import Sequence
from typing import Protocol


class Rows(Protocol):
    """The rows of one or more sources (the entries of `prompts`), numbered through from 0.

    Those that the ledger says were added come after them all. The actor sees to that after each `SteerRequested`.
    """

    @property
    def starts(self) -> Sequence[int]:
        """Each source's first row."""

    def __len__(self) -> int: ...

    def name(self, row: int) -> str:
        """What messages call the prompt, such as `train:2`."""

    def stored_bytes(self, row: int) -> int:
        """What a group keeps of its prompt: the row and the token ids."""

    def length(self, row: int) -> int | None:
        """The prompt's number of tokens, or None for one that no engine may be given."""
