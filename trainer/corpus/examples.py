"""Completions and conversations as tokens, of which only the answers count in the loss."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer.corpus.documents import ASSISTANT, Completion, Conversation
from trainer.corpus.tokenizer import Tokenizer, Tokens
from trainer.errors import TrainerError


def encode_example(example: Completion | Conversation, tokenizer: Tokenizer) -> Tokens:
    """A token that is left out of the loss is given as its complement, `~token`, which is negative."""
    if isinstance(example, Completion):
        if not example.completion.strip():
            return np.empty(0, np.int32)
        tokens, ends = tokenizer.encode_with_ends(example.prompt + example.completion)
        marked = np.where(ends > len(example.prompt), tokens, ~tokens)
        marked = np.concatenate([~tokenizer.start, marked, tokenizer.end])
    else:
        if not any(_answers(example)):
            return np.empty(0, np.int32)
        text = _render(example, tokenizer, len(example.messages))
        tokens, ends = tokenizer.encode_with_ends(text)
        learned = np.zeros(len(tokens), dtype=bool)
        for answer in _answers(example):
            start, end = _span(example, tokenizer, answer, text)
            learned |= (ends > start) & (ends <= end)
        marked = np.where(learned, tokens, ~tokens)
    # Once packed, the first token follows another example, which must not be taught to predict it.
    marked[:1] = np.minimum(marked[:1], ~marked[:1])
    return marked


def _answers(conversation: Conversation) -> Iterator[int]:
    """The numbers of the assistant's messages, except an opening greeting and those of weight 0."""
    for number in range(max(1, conversation.first_answer), len(conversation.messages)):
        message = conversation.messages[number]
        has_answer = message["content"].strip() or message.get("tool_calls")
        if message["role"] == ASSISTANT and has_answer and message.get("weight") != 0:
            yield number


def _span(conversation: Conversation, tokenizer: Tokenizer, answer: int, text: str) -> tuple[int, int]:
    """The position of an answer in `text`, with the marker that ends its turn."""
    start = _common_prefix(_render(conversation, tokenizer, answer, prompting=True), text)
    so_far = _render(conversation, tokenizer, answer + 1)
    content = conversation.messages[answer]["content"].strip()
    if text.startswith(so_far):
        return start, len(so_far)
    # Some templates write the last turn differently from earlier ones.
    if not content or content not in text[start:]:
        raise TrainerError(
            f"the chat template of {tokenizer.name!r} rewrites an answer in {conversation.origin}: "
            "make each answer the last message of a conversation"
        )
    end = text.index(content, start) + len(content)
    return start, end + _common_prefix(so_far.rpartition(content)[2], text[end:])


def _common_prefix(start: str, text: str) -> int:
    """The length of the common prefix."""
    if text.startswith(start):
        return len(start)
    return next((at for at, (a, b) in enumerate(zip(start, text, strict=False)) if a != b), len(text))


def _render(conversation: Conversation, tokenizer: Tokenizer, count: int, *, prompting: bool = False) -> str:
    # This renders in Jinja's sandbox and, unlike transformers' tokenizers, does not import torch.
    from transformers.utils.chat_template_utils import render_jinja_template

    if not tokenizer.chat_template:
        raise TrainerError(
            f"{tokenizer.name!r} has no chat template for the conversation in {conversation.origin}: "
            "give its instruction-tuned release with --tokenizer"
        )
    special_tokens: dict[str, Any] = tokenizer.special_tokens
    try:
        text = render_jinja_template(
            [conversation.messages[:count]],
            tools=conversation.tools or None,
            chat_template=tokenizer.chat_template,
            add_generation_prompt=prompting,
            **special_tokens,
        )[0][0]
        text.encode()  # fails on half a surrogate pair, which the tokenizer cannot take
    except Exception as error:  # noqa: BLE001 - a template is a program, and can raise anything
        raise TrainerError(
            f"the chat template of {tokenizer.name!r} failed on {conversation.origin} ({str(error)!r:.160}): "
            "fix that conversation"
        ) from None
    return text
