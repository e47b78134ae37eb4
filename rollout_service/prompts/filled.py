"""The settings that a row's own fields were filled into. They travel in its JSON, where a `Row` ignores them."""

import msgspec


class _WithFilled(msgspec.Struct):
    filled: dict[str, str] = {}


def with_filled(row: bytes, filled: dict[str, str]) -> bytes:
    """The row's JSON with one more key."""
    return b'%b,"filled":%b}' % (row.removesuffix(b"}"), msgspec.json.encode(filled)) if filled else row


def filled_in(row: bytes) -> dict[str, str]:
    """`assistant_prefix` and `system_prompt`, each only if this row's differs from the config's."""
    return msgspec.json.decode(row, type=_WithFilled).filled
