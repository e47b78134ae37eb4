"""The values of a record, whichever format it came from."""

import decimal
import math

from rollout_service.errors import shorten


class BadRow(Exception):
    """A record cannot be made into a row. The message says why, and the caller adds where."""


class BlankRow(BadRow):
    """Real sets have a few. They are skipped and named, where a missing field is a mistake in the config."""


class Binary(bytes):
    """A value of a binary column that is not text, such as an image. In metadata it becomes base64."""


class Unpadded(dict[str, object]):
    """An Arrow struct without its nulls, which are the fields that only other rows have."""

    def __init__(self, fields: dict[str, object]) -> None:
        super().__init__((name, value) for name, value in fields.items() if value is not None)
        self.padded = fields  # for looking a field up: a row that lacks it is blank, and not a mistake in the config


def as_text(value: object) -> object:
    """Numbers become the text that a CSV file would have given."""
    if isinstance(value, str):
        return value
    if isinstance(value, Binary):
        raise BadRow(f"holds bytes that are not text, {shorten(repr(value), 40)}. Check `encoding`")
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        return format(decimal.Decimal(repr(value)).normalize(), "f")  # no exponent, and no trailing ".0"
    if isinstance(value, int | decimal.Decimal) and not isinstance(value, bool):
        return str(value)
    return value
