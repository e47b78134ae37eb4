"""Groups whose large row is fetched from the service only when a trainer's rank reads it."""

from collections.abc import Callable
from typing import Any

from rollout_service import wire
from rollout_service.records import Group
from rollout_service.wire import Row, StoredGroup


class _GroupWithoutRow(Group, kw_only=True, eq=False):
    _fetch: Callable[[str], Row]

    def __getattr__(self, name: str) -> Any:
        """Fetches the row when `prompt`, `answer` or `metadata` is first read."""
        if name not in Row.__struct_fields__:
            raise AttributeError(name)
        row = self._fetch(self.prompt_id)
        for field in Row.__struct_fields__:
            if not _is_set(self, field):
                setattr(self, field, getattr(row, field))
        return getattr(self, name)

    def __copy__(self) -> Group:
        return Group(**_fields_of(self))

    def __reduce__(self) -> Any:
        return self.__copy__().__reduce__()


def open_group(stored: StoredGroup, fetch: Callable[[str], Row]) -> Group:
    """Decodes a stored group. If its row was left out, `fetch` is later called with its prompt id."""
    if stored.row:
        return wire.open_group(stored)
    group = _GroupWithoutRow(**_fields_of(wire.open_group(stored, Row("", None, {}))), _fetch=fetch)
    for field in Row.__struct_fields__:
        delattr(group, field)
    return group


def _fields_of(group: Group) -> dict[str, Any]:
    return {name: getattr(group, name) for name in Group.__struct_fields__}


def _is_set(group: Group, field: str) -> bool:
    try:
        object.__getattribute__(group, field)
    except AttributeError:
        return False
    return True
