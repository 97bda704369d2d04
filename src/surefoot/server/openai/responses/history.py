"""What a request takes from the responses that were stored for its API key."""

from dataclasses import dataclass

from surefoot.core.errors import InvalidRequest
from surefoot.server.chat.store import MAX_BYTES_PER_KEY, ResponseStore, StoredResponse
from surefoot.server.http.bodies import parse_json
from surefoot.server.http.encoding import Json, encode
from surefoot.server.http.errors import ApiError

_FORGOTTEN = "This server keeps only recent responses, and none across a restart."


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An item's id holds its response's id, so that a reference needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _response_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def _reference(item: Json) -> str | None:
    """The type of a reference is optional."""
    is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
    return str(item.get("id")) if is_reference else None


@dataclass(frozen=True)
class History:
    """It is looked up on the event loop, which owns the store. Any thread may then decode it."""

    previous: StoredResponse | None
    referenced: dict[str, StoredResponse | None]

    @classmethod
    def look_up(
        cls, store: ResponseStore, key: bytes, previous_id: str | None, items: list[Json]
    ) -> "History":
        previous = store.get(key, previous_id) if previous_id else None
        if previous_id and not previous:
            message = f"Previous response with id '{previous_id}' not found. {_FORGOTTEN}"
            raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
        ids = {_response_of(id) for id in map(_reference, items) if id}
        return cls(previous, {id: store.get(key, id) for id in ids})

    def earlier_items(self) -> list[Json]:
        items: list[Json] = parse_json(self.previous.items) if self.previous else []
        return items

    def resolve(self, items: list[Json]) -> list[Json]:
        """`items`, with each reference replaced by the output item that it names."""
        responses = (parse_json(each.response) for each in self.referenced.values() if each)
        known = {item["id"]: item for response in responses for item in response["output"]}
        resolved, size = [], 0
        for item in items:
            if id := _reference(item):
                if id not in known:
                    raise ApiError(404, f"Item with id '{id}' not found. {_FORGOTTEN}", "input")
                item = known[id]
                if (size := size + len(encode(item))) > MAX_BYTES_PER_KEY:
                    message = f"`input` refers to more than {MAX_BYTES_PER_KEY} bytes of items."
                    raise InvalidRequest(message, "input")
            resolved.append(item)
        return resolved


def find(store: ResponseStore, key: bytes, id: str) -> StoredResponse:
    if stored := store.get(key, id):
        return stored
    raise ApiError(404, f"Response with id '{id}' not found. {_FORGOTTEN}")
