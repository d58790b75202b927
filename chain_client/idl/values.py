"""Between plain values and the classes that anchorpy generates.

In plain form a struct is a dict, a variant is `"Name"` or `{"Name": payload}`, fixed text is a `str` and a
fixed list holds only its live items. Bytes may be given as hex, and keys as base58.
"""

from collections.abc import Mapping
from typing import Any

from solders.pubkey import Pubkey

from chain_client.idl.document import Idl, Json, is_named


class AnchorValues:
    def __init__(self, idl: Idl, classes: Mapping[str, Any]) -> None:
        self._idl = idl
        self._classes = classes

    def to_anchor(self, kind: Json, value: Any) -> Any:
        match kind:
            case "pubkey":
                return Pubkey.from_string(value) if isinstance(value, str) else value
            case "bytes" | {"array": ["u8", _]}:
                return bytes.fromhex(value) if isinstance(value, str) else bytes(value)
            case {"option": inner}:
                return None if value is None else self.to_anchor(inner, value)
            case {"vec": inner} | {"array": [inner, _]}:
                return [self.to_anchor(inner, item) for item in value]
            case {"defined": {"name": name}}:
                return self._instance(name, value)
        return value

    def to_plain(self, kind: Json, value: Any) -> Any:
        match kind:
            case "bytes" | {"array": ["u8", _]}:
                return bytes(value)
            case {"option": inner}:
                return None if value is None else self.to_plain(inner, value)
            case {"vec": inner} | {"array": [inner, _]}:
                return [self.to_plain(inner, item) for item in value]
            case {"defined": {"name": name}}:
                return self._plain(name, value)
        return value

    def plain_fields(self, fields: Json, value: Any) -> dict[str, Any]:
        return {f["name"]: self.to_plain(f["type"], getattr(value, f["name"])) for f in fields}

    def _anchor_fields(self, fields: Json, value: Any) -> dict[str, Any]:
        return {f["name"]: self.to_anchor(f["type"], value[f["name"]]) for f in fields}

    def _instance(self, name: str, value: Any) -> Any:
        if size := self._idl.text_size(name):
            if len(encoded := value.encode()) > size:
                raise ValueError(f"{len(encoded)} bytes of text do not fit in {size}")
            return encoded.ljust(size, b"\0")
        body = self._idl.definition(name)
        if slots := self._idl.list_slots(name):
            item, capacity = slots
            if len(value) > capacity:
                raise ValueError(f"{len(value)} items do not fit in {name}, which holds {capacity}")
            padded = [*value, *[self._zero(item)] * (capacity - len(value))]
            return self._anchor_fields(body["fields"], {"data": padded, "len": len(value)})
        if body["kind"] == "struct":
            return self._anchor_fields(body["fields"], value)
        ((tag, payload),) = [(value, None)] if isinstance(value, str) else value.items()
        variant, fields = getattr(self._classes[name], tag), _variant_fields(body, tag)
        if not fields or is_named(fields[0]):
            return variant(**self._anchor_fields(fields, payload))
        if isinstance(inner := self.to_anchor(fields[0], payload), dict):
            # Inside a variant, anchorpy would flatten the enums in a dict. It leaves a dataclass whole.
            inner = self._classes[fields[0]["defined"]["name"]](**inner)
        return variant((inner,))

    def _plain(self, name: str, value: Any) -> Any:
        if self._idl.text_size(name):
            return bytes(value).partition(b"\0")[0].decode(errors="replace")
        if slots := self._idl.list_slots(name):
            return [self.to_plain(slots[0], item) for item in value.data[: value.len]]
        body = self._idl.definition(name)
        if body["kind"] == "struct":
            return self.plain_fields(body["fields"], value)
        tag = body["variants"][value.index]["name"]
        if not (fields := _variant_fields(body, tag)):
            return tag
        if is_named(fields[0]):
            return {tag: self.plain_fields(fields, value)}
        return {tag: self.to_plain(fields[0], value.tuple_data[0])}

    def _zero(self, kind: Json) -> Any:
        """What an unused list slot holds."""
        if isinstance(kind, str):
            return 0
        name = kind["defined"]["name"]
        if self._idl.text_size(name):
            return ""
        return {f["name"]: self._zero(f["type"]) for f in self._idl.definition(name)["fields"]}


def _variant_fields(enum: Json, tag: str) -> Json:
    return next(variant.get("fields", []) for variant in enum["variants"] if variant["name"] == tag)
