"""What the Responses API has given to one episode, which a later request may name by its id."""

from rollout_service.episodes.agents.apis.api import Json
from rollout_service.episodes.agents.exchange import ApiError


class Given:
    def __init__(self) -> None:
        self._items: dict[str, Json] = {}
        self._reply_ids: dict[str, str] = {}  # by the id of a stream that began before its reply had one

    def add(self, written: Json, *, streamed_as: str | None = None) -> None:
        """Takes a reply in any API. Only responses have an output."""
        if "output" in written:
            self._items.update((item["id"], item) for item in written["output"])
            if streamed_as:
                self._reply_ids[streamed_as] = written["id"]

    def resolve(self, body: Json) -> None:
        """Puts each item in place of the reference to it. Raises `ApiError`."""
        if isinstance(previous := body.get("previous_response_id"), str):
            body["previous_response_id"] = self._reply_ids.get(previous, previous)
        if isinstance(body.get("input"), list):
            body["input"] = [self._item(each["id"]) if _is_a_reference(each) else each for each in body["input"]]

    def _item(self, item_id: object) -> Json:
        if not isinstance(item_id, str) or item_id not in self._items:
            raise ApiError(
                f"An item_reference names {item_id!r}, which this episode has not been given.", param="input"
            )
        return self._items[item_id]


def _is_a_reference(item: object) -> bool:
    if not isinstance(item, dict) or "id" not in item:
        return False
    return item.get("type") == "item_reference" or (not item.get("type") and "role" not in item)
