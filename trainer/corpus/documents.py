"""What input files hold: text, completions or conversations."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainer.corpus.sources import Source
from trainer.errors import TrainerError

Message = dict[str, Any]

ASSISTANT = "assistant"
_SHAPES = (("messages",), ("conversations",), ("prompt", "completion"), ("text",))
_OPTIONAL = ("system", "tools")
_ROLES = {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT}
_KNOWN_ROLES = ("system", "developer", "user", ASSISTANT, "tool")


@dataclass(frozen=True)
class Text:
    place: str
    stretches: Iterable[str]  # read as they are needed


@dataclass(frozen=True)
class Completion:
    place: str
    prompt: str
    completion: str

    @property
    def characters(self) -> int:
        return len(self.prompt) + len(self.completion)


@dataclass(frozen=True)
class Conversation:
    place: str
    messages: list[Message]
    first_answer: int = 0  # the assistant's messages before this one are part of the prompt
    tools: list[Any] | None = None

    @property
    def characters(self) -> int:
        return sum(len(message["content"]) for message in self.messages)


Document = Text | Completion | Conversation


def read_documents(source: Source, field: str | None) -> Iterator[Document]:
    """`field` is the key of a record's text. Without it, the record's keys tell what it is."""
    if not source.has_records:
        yield Text(str(source), source.text())
        return
    for place, record in source.records(partial(_keys, str(source), field)):
        values = {_plain(key): record[key] for key in _keys(place, field, list(record))}
        yield _document(place, values) if field is None else Text(place, [_string(place, *values.popitem())])


def _keys(place: str, field: str | None, keys: list[str]) -> list[str]:
    if field in keys:
        return [field]
    spelt = {_plain(key): key for key in keys} | {key: key for key in keys}
    for shape in _SHAPES if field is None else [(_plain(field),)]:
        if all(name in spelt for name in shape):
            return [spelt[name] for name in shape + (_OPTIONAL if field is None else ()) if name in spelt]
    wanted = "text, messages, or prompt and completion" if field is None else repr(field)
    raise TrainerError(f"{place} has no {wanted}, only {keys!r:.200}: name the text's key with --field")


def _document(place: str, values: dict[str, Any]) -> Document:
    system, tools = values.pop("system", None), values.pop("tools", None)
    if "text" in values:
        return Text(place, [_string(place, "text", values["text"])])
    if tools and not isinstance(tools, list):
        raise TrainerError(f"{place} has tools that are not a list: give a list of JSON schemas")
    if "prompt" not in values:
        return Conversation(place, _led_by(place, system, _messages(place, *values.popitem())), tools=tools)
    if isinstance(values["prompt"], list):
        prompt, completion = (_messages(place, *item) for item in values.items())
        prompt = _led_by(place, system, prompt)
        return Conversation(place, prompt + completion, len(prompt), tools)
    return Completion(place, *(_string(place, *item) for item in values.items()))


def _led_by(place: str, system: Any, messages: list[Message]) -> list[Message]:
    if not system or any(message["role"] == "system" for message in messages):
        return messages
    return [{"role": "system", "content": _string(place, "system", system)}, *messages]


def _messages(place: str, key: str, value: Any) -> list[Message]:
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise TrainerError(f"{place} has no list of messages under {key!r}: give each a role and content")
    return [_message(place, message) for message in value]


def _message(place: str, given: Message) -> Message:
    message = {_plain(key): value for key, value in given.items()}
    role = _plain(str(message.pop("role", message.pop("from", None))))
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise TrainerError(f"{place} has a message whose role is {role!r:.40}: use system, user or assistant")
    if not message.keys() & {"content", "value", "tool_calls"}:
        raise TrainerError(f"{place} has a message without content: give each a role and content")
    content = _string(place, "content", message.pop("content", message.pop("value", None)))
    # Parquet gives every message every key, and templates take a key's presence for a value.
    others = {key: value for key, value in message.items() if value is not None}
    return others | {"role": role, "content": content}


def _string(place: str, key: str, value: Any) -> str:
    if not isinstance(value, str | None):
        raise TrainerError(f"{place} has {value!r:.40} under {key!r}, which is not a string: make it one")
    try:
        (value or "").encode()
    except UnicodeEncodeError:
        raise TrainerError(f"{place} has half of a surrogate pair under {key!r}: remove it") from None
    return value or ""


def _plain(key: str) -> str:
    return key.strip().lower()
