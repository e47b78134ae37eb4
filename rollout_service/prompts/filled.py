"""An `assistant_prefix` with a row's fields filled in. It travels in the row's JSON, where a `Row` ignores it."""

import msgspec


class _WithPrefix(msgspec.Struct):
    assistant_prefix: str | None = None


def with_prefix(row: bytes, prefix: str) -> bytes:
    """The row's JSON with one more key."""
    return b'%b,"assistant_prefix":%b}' % (row.removesuffix(b"}"), msgspec.json.encode(prefix))


def prefix_in(row: bytes, configured: str | None) -> str | None:
    """The row's own, or else the config's."""
    if not configured:
        return None
    own = msgspec.json.decode(row, type=_WithPrefix).assistant_prefix
    return configured if own is None else own
