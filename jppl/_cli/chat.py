"""Renders a chat with the model's template, and finds the assistant's tokens."""

import re
from typing import Any

import numpy as np

from jppl import Document
from jppl._cli.inputs import Item

_PLACEHOLDER = {"role": "assistant", "content": "\U000f0000"}  # A private-use character.


class ChatEncoder:
    """An assistant's turn is its content and the end-of-turn token, or what the template marks."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ValueError("--chat needs a model with a chat template, and --model has none")
        self._tokenizer = tokenizer
        self._has_markers = re.search(r"\{%-?\s*generation\s*-?%\}", tokenizer.get_chat_template())
        special = [x.content for x in tokenizer.added_tokens_decoder.values() if x.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
        eos = re.escape(tokenizer.eos_token or special[0])
        self._end_of_turn = re.compile(rf"{self._special.pattern}|\s*{eos}|")

    def encode(self, item: Item) -> Document:
        try:
            text = self._render(item.content)
            encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            starts, stops = np.array(encoded["offset_mapping"], int).reshape(-1, 2).T
            is_content, in_turn = np.zeros((2, len(text)), bool)
            if self._has_markers:
                options = {"return_dict": True, "return_assistant_tokens_mask": True}
                marked = self._tokenizer.apply_chat_template(item.content, **options)
                mask = np.array(marked["assistant_masks"], bool)
                for start, stop in zip(starts[mask], stops[mask], strict=True):
                    is_content[start:stop] = True
            else:
                for start, stop in self._find_turns(item.content, text):
                    end_of_turn: Any = self._end_of_turn.match(text, stop)
                    is_content[start:stop] = in_turn[start : end_of_turn.end()] = True
                counts = np.concatenate([[0], np.cumsum(in_turn)])
                mask = counts[stops] > counts[starts]
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"{item.id}: the chat template failed: {error}") from error
        for match in self._special.finditer(text):
            is_content[match.start() : match.end()] = False
        content = "".join(map(text.__getitem__, np.flatnonzero(is_content).tolist()))
        sizes = len(content.encode()), len(content.split())
        return Document(
            encoded["input_ids"], content, item.group, *sizes, id=item.id, target_mask=mask
        )

    def _render(self, messages: list[dict[str, Any]]) -> str:
        return self._tokenizer.apply_chat_template(messages, tokenize=False)

    def _find_turns(self, messages: list[dict[str, Any]], text: str) -> list[tuple[int, int]]:
        """The span of `text` that changes when each assistant message is replaced.

        Rendering prefixes of the chat would not do: a template may treat the last turn specially.
        """
        spans = []
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                other = self._render([*messages[:index], _PLACEHOLDER, *messages[index + 1 :]])
                before, placeholder, after = other.partition(_PLACEHOLDER["content"])
                if not placeholder:
                    raise ValueError(f"it does not render the content of message {index}")
                start = _count_common_prefix(text, before)
                spans.append(
                    (start, len(text) - _count_common_prefix(text[start:][::-1], after[::-1]))
                )
        return spans


def _count_common_prefix(text: str, prefix: str) -> int:
    if text.startswith(prefix):
        return len(prefix)
    pairs = enumerate(zip(text, prefix, strict=False))
    return next((index for index, (a, b) in pairs if a != b), len(text))
