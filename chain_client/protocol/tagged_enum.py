"""Rust-style enums as dataclasses, and the plain form that run files and JSON reports share."""

from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any, ClassVar, dataclass_transform


@dataclass_transform(frozen_default=True)
class Variant:
    """One case of an on-chain enum, as a frozen dataclass. `name` is the chain's name for it.

    A `bare` variant wraps one unnamed value, so its plain form is `{"Local": "path"}` with no field name.
    """

    variant: ClassVar[str]
    bare: ClassVar[bool]

    def __init_subclass__(cls, name: str = "", bare: bool = False) -> None:
        cls.variant, cls.bare = name, bare
        dataclass(frozen=True)(cls)


def to_plain(value: Any) -> Any:
    """Dicts, lists, numbers and text: bytes become hex, and a variant `"Name"` or `{"Name": payload}`."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    if not is_dataclass(value):
        return value
    payload = {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    if not isinstance(value, Variant):
        return payload
    if not payload:
        return value.variant
    return {value.variant: next(iter(payload.values())) if value.bare else payload}
