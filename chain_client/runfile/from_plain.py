"""From the plain form back to the protocol's dataclasses: the inverse of `to_plain`."""

from dataclasses import fields, is_dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from chain_client.protocol.tagged_enum import Variant


def from_plain(kind: Any, value: Any) -> Any:
    """`value` must already have the right shape."""
    if value is None:
        return None
    if isinstance(kind, UnionType):
        cases = [case for case in get_args(kind) if case is not NoneType]
        return from_plain(cases[0], value) if len(cases) == 1 else _variant(cases, value)
    if get_origin(kind) is tuple:
        return tuple(from_plain(get_args(kind)[0], item) for item in value)
    if kind is bytes:
        return bytes.fromhex(value) if isinstance(value, str) else bytes(value)
    if issubclass(kind, Enum):
        return kind[value]
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{name: from_plain(hint, value[name]) for name, hint in _fields(kind).items()})
    return value


def _variant(cases: list[type[Variant]], value: Any) -> Any:
    ((name, payload),) = [(value, {})] if isinstance(value, str) else value.items()
    case = next(case for case in cases if case.variant == name)
    return from_plain(case, dict.fromkeys(_fields(case), payload) if case.bare else payload)


def _fields(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind)}
