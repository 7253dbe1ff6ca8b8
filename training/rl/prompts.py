"""Encodes prompts for RL. Such a sample has nothing to learn yet, and keeps its row for the reward functions."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from isotrain.common.errors import RowError
from isotrain.configs.options.tasks import RLOptions
from isotrain.data.batch import IGNORED, Sample
from isotrain.data.encoder import Encoder
from isotrain.data.files.container import Row
from isotrain.data.options.dialects import (
    BEFORE_AN_INPUT,
    CHAT_COLUMNS,
    holds_messages,
    plain_prompt,
    prompt_messages,
    to_chat,
)
from isotrain.data.options.marks import refuse_row_media
from isotrain.data.rows.formats import Chat, Document, Format, Message, Watched, format_of, formats_among, match_format
from isotrain.data.rows.template import RenderedText
from isotrain.data.rows.tokenizer import Encoded, TextTokenizer
from isotrain.training.rl.built_in import check_row
from isotrain.training.rl.rollout import PromptRow
from isotrain.training.rl.tools import Tools

_QUESTIONS = ("question", "problem", "instruction", "query", "input")  # text that goes through the chat template
_CHATS = (*CHAT_COLUMNS, "chosen")  # these may end with an answer, which is left off
# The prompt is in the first of these columns that a row has.
_COLUMNS = ("prompt", "messages", "conversations", "conversation", *_QUESTIONS, "chosen", "text", "contents", "history")


def prompt_encoder(options: RLOptions, tools: Tools) -> Callable[[TextTokenizer, int], "PromptEncoder"]:
    """Returns the encoder of RL's rows. It shows the model the tools, and refuses rows that can't be scored."""
    schemas, check = list(tools.schemas.values()), partial(check_row, options.rewards)
    return partial(PromptEncoder, tools=schemas, check=check, has_environment=bool(options.environment))


class PromptEncoder(Encoder):
    """Encodes a row as a prompt to generate from. The sample's `extra` is its `PromptRow`.

    `tools` are the schemas of the functions that the model may call, and `check` raises for a row that can't be scored.
    With `has_environment`, every prompt is a chat that the environment may add to, so a row needs none of its own.
    """

    unread_phrase = "columns left to the rewards"

    def __init__(
        self,
        text_tokenizer: TextTokenizer,
        vocab_size: int,
        tools: Sequence[dict[str, Any]],
        check: Callable[[Row], None],
        has_environment: bool = False,
    ) -> None:
        super().__init__(text_tokenizer, vocab_size)
        self.tools = list(tools)
        self.check = check
        self.has_environment = has_environment
        self.formats: list[Format] = [(name,) for name in self.config.text_keys or _COLUMNS]

    def select(self, names: Sequence[str]) -> list[str]:
        if not self._lacks_prompt(names):
            match_format(names, self.formats)
        return list(names)  # a reward function may want any of them

    def parse(self, row: Row) -> tuple[list[Document | Chat], Any]:
        column = None
        if not self._lacks_prompt([name for name, value in row.items() if value not in (None, "")]):
            (column,) = format_of(row, lambda names: match_format(names, self.formats))
        columns = dict(row)
        self.check(columns)
        columns.pop("prompt", None)
        if column is None:
            return self._parse_chat([{"role": "user", "content": ""}], row, columns)
        taken = []
        if column not in BEFORE_AN_INPUT:
            taken.append("context")  # beside a whole prompt, it may be what a reward checks the answer against
        if not self._is_chat(row, column):
            text = plain_prompt(row, column, self.config.data_type, taken)
            return [Document("", text)], PromptRow(text, columns, {}, [])

        messages = prompt_messages(row, column, taken)
        while column in _CHATS and len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        if messages[-1]["role"] == "assistant":
            raise RowError(f"{column} ends with the assistant's turn, which the model is to write. Leave it off")
        return self._parse_chat(messages, row, columns)

    def with_observation(self, prompt: PromptRow, observation: str) -> Sample:
        """Encodes a chat again, with an environment's first words at the end of its last message."""
        assert isinstance(prompt.content, list)
        *earlier, last = prompt.content
        messages = [*earlier, last | {"content": last["content"] + observation}]
        chat = Chat(messages, prompt.tools, template_kwargs=prompt.template_kwargs)
        encoded = list(self.text_tokenizer.tokenize([self.mark(chat, Counter())]))
        samples = self.finish(encoded, prompt._replace(content=messages), Counter())
        if not samples:
            raise RowError(f"with it the prompt has {len(encoded[0][0]):,} tokens. Raise data.max_seq_len above that")
        return samples[0]

    def _lacks_prompt(self, names: Sequence[str]) -> bool:
        """Says whether the environment is to write the whole prompt."""
        return self.has_environment and not self.config.text_keys and not formats_among(names, self.formats)

    def _parse_chat(self, messages: list[Message], row: Row, columns: Row) -> tuple[list[Document | Chat], PromptRow]:
        chat = to_chat(messages, row)
        if self.tools and chat.tools and _by_name(chat.tools) != _by_name(self.tools):
            chat.events.append("other_tools")
        chat.tools = self.tools or chat.tools
        return [chat], PromptRow(chat.messages, columns, chat.template_kwargs, chat.tools)

    def screen(self, row: Watched, texts: list[Document | Chat], counts: Counter[str]) -> bool:
        """A label or a weight is left to the rewards here, like every other column."""
        refuse_row_media(row, texts)
        if self.has_blank_question(texts[0]) and not self.has_environment:
            counts["blank"] += 1
            return False
        return True

    def mark(self, text: Document | Chat, counts: Counter[str]) -> RenderedText:
        if isinstance(text, Document):
            return RenderedText(text.prompt or "", [])
        rendered = self.render(text, counts, prompt=True)
        return RenderedText(rendered.text, [], rendered.trusted)

    def finish(self, texts: list[Encoded], extra: PromptRow, counts: Counter[str]) -> list[Sample]:
        ids, _ = texts[0]
        if not len(ids):
            counts["empty"] += 1
            return []
        if isinstance(extra.content, str):
            ids = np.concatenate([np.array(self.text_tokenizer.missing_bos(ids), np.int64), ids])
        if len(ids) >= self.config.max_seq_len:
            counts.update(too_long=1, lost_tokens=len(ids))
            return []
        return [Sample(ids, np.full_like(ids, IGNORED), extra=extra)]

    def _is_chat(self, row: Row, column: str) -> bool:
        """Says whether a prompt goes through the chat template. An empty one doesn't, so that it is dropped."""
        if row[column] == "":
            return False
        data_type = self.config.data_type
        is_question = data_type == "conversation" or (data_type == "auto" and column in _QUESTIONS)
        return is_question or bool(self.tools) or self.has_environment or holds_messages(row, column)


def _by_name(tools: list[dict[str, Any]]) -> dict[str, Any]:
    return {tool["function"]["name"]: tool["function"] for tool in tools}
