"""Reading an IDL file. Nothing here imports anchorpy, which is slow to load."""

import json
from functools import cache
from importlib import resources
from typing import Any

Json = Any


class Idl:
    """An Anchor 0.30 IDL.

    Ours add two conventions: an alias named `Text<N>` is zero-filled UTF-8, and a struct of `data` and
    `len` is a list of fixed capacity.
    """

    def __init__(self, content: Json) -> None:
        self.content = content
        self.address: str = content["address"]
        self.types: dict[str, Json] = {entry["name"]: entry for entry in content["types"]}
        self.instructions: dict[str, Json] = {entry["name"]: entry for entry in content["instructions"]}

    def definition(self, name: str) -> Json:
        return self.types[name]["type"]

    def text_size(self, name: str) -> int | None:
        """The bytes that a text type holds, or None for any other type."""
        return self.definition(name)["alias"]["array"][1] if name.startswith("Text") else None

    def list_slots(self, name: str) -> tuple[Json, int] | None:
        """The item type and capacity of a list type, or None for any other type."""
        fields = self.definition(name).get("fields", [])
        if [field["name"] for field in fields] != ["data", "len"]:
            return None
        item, capacity = fields[0]["type"]["array"]
        return item, capacity


def defined(name: str) -> Json:
    """A reference to a named type."""
    return {"defined": {"name": name}}


def is_named(field: Json) -> bool:
    """Whether a variant's field has a name. One without is written as its bare type."""
    return isinstance(field, dict) and "name" in field


@cache
def read(program: str) -> Idl:
    return Idl(json.loads(resources.files(__package__).joinpath(f"{program}.json").read_bytes()))
