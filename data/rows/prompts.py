"""Prompts for RL: a sample with nothing to learn yet, which keeps its row for the reward functions."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from isotrain.configs.errors import RowError
from isotrain.data.batch import IGNORED, Sample
from isotrain.data.files.container import Row
from isotrain.data.rows.encoder import Encoded, Encoder
from isotrain.data.rows.formats import Document, filled, is_conversation, match_format, plain_prompt, prompt_messages
from isotrain.data.rows.messages import Chat, Message, to_chat
from isotrain.data.rows.template import RenderedText
from isotrain.data.rows.tokenizer import TextTokenizer

_QUESTIONS = ("question", "problem", "instruction", "query", "input")  # text that goes through the chat template
_CHATS = ("messages", "conversations", "conversation", "chosen")  # these may end with an answer, which is left off
_COLUMNS = ("prompt", *_CHATS[:-1], *_QUESTIONS, "chosen", "text")


class Prompt(NamedTuple):
    content: str | list[Message]
    columns: Row


class PromptEncoder(Encoder):
    """A sample's `extra` is its `Prompt`.

    `tools` are the schemas of the functions that the model may call, and `check` raises for a row that can't be scored.
    """

    def __init__(
        self,
        text_tokenizer: TextTokenizer,
        vocab_size: int,
        tools: Sequence[dict[str, Any]],
        check: Callable[[Row], None],
    ) -> None:
        super().__init__(text_tokenizer, vocab_size)
        self.tools, self.check = list(tools), check
        self.formats: list[tuple[str, ...]] = [(name,) for name in self.config.text_keys or _COLUMNS]

    def select(self, names: Sequence[str]) -> list[str]:
        match_format(names, self.formats)
        return list(names)

    def parse(self, row: Row) -> tuple[list[Document | Chat], Any]:
        (column,) = match_format(filled(row), self.formats)[0]
        columns, kind = {name: value for name, value in row.items() if name != "prompt"}, self.config.data_type
        is_question = kind == "conversation" or (kind == "auto" and column in _QUESTIONS)
        self.check(row)
        if row[column] == "" or not (is_question or self.tools or is_conversation(row[column])):
            return [Document("", text := plain_prompt(row, column, kind))], Prompt(text, columns)
        messages = prompt_messages(row, column)
        while column in _CHATS and len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        if messages[-1]["role"] == "assistant":
            raise RowError(f"{column} ends with the assistant's turn, which the model is to write. Leave it off")
        chat = to_chat(messages, row)
        chat.tools = self.tools or chat.tools
        return [chat], Prompt(chat.messages, columns)

    def mark(self, text: Document | Chat, counts: Counter[str]) -> RenderedText:
        if isinstance(text, Document):
            return RenderedText(text.prompt or "", [])
        marked = self.render(text, counts, prompt=True)
        return RenderedText(marked.text, [], marked.trusted)

    def finish(self, texts: list[Encoded], extra: Prompt, counts: Counter[str]) -> list[Sample]:
        ids = texts[0][0]
        if not len(ids):
            counts["empty"] += 1
            return []
        if isinstance(extra.content, str) and ids[:1].tolist() != self.text_tokenizer.bos:
            ids = np.concatenate([np.array(self.text_tokenizer.bos, np.int64), ids])
        if len(ids) >= self.config.max_seq_len:
            counts.update(too_long=1, lost_tokens=len(ids))
            return []
        return [Sample(ids, np.full_like(ids, IGNORED), extra=extra)]
