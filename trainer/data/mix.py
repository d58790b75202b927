"""The JSON document that describes a weighted mix."""

import json
from dataclasses import dataclass
from typing import Any

from trainer.data.locations import Bucket, Location, Numbered
from trainer.errors import TrainerError

MAX_MIX_BYTES = 1 << 20
MAX_SOURCES = 64
_WIDTHS = {"twobytes": 2, "fourbytes": 4}


@dataclass(frozen=True)
class Source:
    location: Location
    width: int  # bytes a token
    seed: bytes | None = None


@dataclass(frozen=True)
class Mix:
    sources: tuple[Source, ...]
    weights: tuple[float, ...] | None = None  # each source's number of samples, when absent
    seed: bytes | None = None


class _Fault(Exception):
    """It names keys and never quotes values, which may be secret."""


def parse_mix(content: bytes, name: str) -> Mix:
    try:
        return _mix(json.loads(content, object_pairs_hook=_folded))
    except json.JSONDecodeError as error:
        fault = f"line {error.lineno}, column {error.colno} is not JSON ({error.msg})"
    except UnicodeDecodeError:
        fault = "it is not UTF-8"
    except (RecursionError, ValueError, OverflowError):
        fault = "it is nested too deeply, or has too long a number"
    except _Fault as error:
        fault = str(error)
    raise TrainerError(f"{name} is not a weighted mix: {fault}; correct the file")


def _folded(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if _fold(key) in table:
            raise _Fault(f"the key {key[:40]!r} is given twice")
        table[_fold(key)] = value
    return table


def _fold(word: str) -> str:
    return word.strip().lower()


def _mix(document: Any) -> Mix:
    shuffle, providers = _fields(document, "the document", "shuffle", "providers")
    if not isinstance(providers, list) or not 1 <= len(providers) <= MAX_SOURCES:
        raise _Fault(f"providers must be a list of 1 to {MAX_SOURCES} sources")
    is_weighted, sources, weights = isinstance(providers[0], list), [], []
    for place, provider in enumerate(providers):
        key = f"providers[{place}]"
        match provider:
            case dict() if not is_weighted:
                sources.append(_source(provider, key))
            case [source, weight] if is_weighted:
                if type(weight) not in (int, float) or not 0 <= weight < float("inf"):
                    raise _Fault(f"the weight of {key} must be a number of 0 or more, without quotes")
                sources.append(_source(source, key))
                weights.append(float(weight))
            case _:
                raise _Fault(f"providers must be all sources or all [source, weight] pairs, and {key} is not")
    if is_weighted and not any(weights):
        raise _Fault("every weight is 0")
    return Mix(tuple(sources), tuple(weights) or None, _seed(shuffle, "shuffle"))


def _source(value: Any, key: str) -> Source:
    location, size, shuffle = _fields(value, key, "location", "token_size_in_bytes", "shuffle")
    if not isinstance(size, str) or _fold(size) not in _WIDTHS:
        raise _Fault(f'{key}.token_size_in_bytes must be "TwoBytes" or "FourBytes"')
    return Source(
        _location(location, f"{key}.location"), _WIDTHS[_fold(size)], _seed(shuffle, f"{key}.shuffle")
    )


def _location(value: Any, key: str) -> Location:
    match list(value.items()) if isinstance(value, dict) else None:
        case [("singleurl", url)]:
            return _text(url, f"{key}.SingleUrl")
        case [("numberedfiles", table)]:
            key, bits = f"{key}.NumberedFiles", {"start_index": 32, "n_left_pad_zeros": 8, "num_files": 32}
            template, *numbers = _fields(table, key, "url_template", *bits)
            for number, (name, size) in zip(numbers, bits.items(), strict=True):
                if not _fits(number, size):
                    raise _Fault(
                        f"{key}.{name} must be a whole number from 0 to {2**size - 1}, without quotes"
                    )
            return Numbered(_text(template, f"{key}.url_template"), *numbers)
        case [("gcp", table)]:
            name, prefix = _fields(table, f"{key}.Gcp", "bucket_name", "filter_directory")
            return Bucket(_text(name, f"{key}.Gcp.bucket_name"), _text(prefix, f"{key}.Gcp.filter_directory"))
    raise _Fault(f"{key} must have just one of the keys SingleUrl, NumberedFiles and Gcp")


def _seed(value: Any, key: str) -> bytes | None:
    match value:
        case str() if _fold(value) == "dontshuffle":
            return None
        case {"seeded": list(seed)} if len(value) == 1 and len(seed) == 32 and all(_fits(n, 8) for n in seed):
            return bytes(seed)
    raise _Fault(f'{key} must be "DontShuffle" or {{"Seeded": [32 numbers from 0 to 255]}}')


def _fields(value: Any, key: str, *names: str) -> list[Any]:
    if not isinstance(value, dict):
        raise _Fault(f"{key} must be an object with the keys {', '.join(names)}")
    if missing := [name for name in names if name not in value]:
        raise _Fault(f"{key} lacks {' and '.join(missing)}")
    # A stray "weight" in a source would otherwise be ignored, and the mix weighted by size.
    if unknown := [name for name in value if name not in names and "weight" in name]:
        raise _Fault(f"{key} has the key {unknown[0][:40]!r}, but weights go in [source, weight] pairs")
    return [value[name] for name in names]


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str) or len(value) > 2048 or not value.strip().isprintable():
        raise _Fault(f"{key} must be one line of text, of 2,048 characters at most")
    return value.strip()


def _fits(value: Any, bits: int) -> bool:
    return type(value) is int and 0 <= value < 1 << bits
