"""`data.chat_template: auto` keeps the tokenizer's own template if it can render the data, and else takes ChatML."""

import itertools
import logging
from collections import Counter
from contextlib import suppress
from datetime import date

from isotrain.common.errors import RowError, UserError
from isotrain.data.edges.corpus import Corpus
from isotrain.data.rows.messages import Chat
from isotrain.data.rows.template import ChatTemplate, Renderer

log = logging.getLogger(__name__)

_ROWS_FOR_TEMPLATE = 100_000  # of each source


def choose_template(corpus: Corpus) -> str | None:
    """Tries a chat of each shape that the first rows have. None is the tokenizer's own."""
    if not corpus.tokenizer.chat_template:
        return None
    chats = {}
    for manifest in [*corpus.sources, *corpus.eval_sets.values()]:
        kept = corpus.first_rows(manifest) if corpus.config.transform else ()  # it may drop all of the first
        for record in itertools.chain(kept, itertools.islice(manifest.records(), _ROWS_FOR_TEMPLATE)):
            with suppress(RowError):
                for chat in corpus.encoder.parse_record(record)[1]:
                    if isinstance(chat, Chat):
                        chats[bool(chat.tools), frozenset((each["role"], *each) for each in chat.messages)] = chat
    renderer = Renderer(corpus.tokenizer, None, date.today(), corpus.config.chat_template_kwargs)
    try:
        template = ChatTemplate(renderer, corpus.decisions.added_tokens)
        for chat in chats.values():
            template.render(chat, Counter(), prompt=chat.messages[-1]["role"] != "assistant")
    except UserError as error:
        log.info(f"Chats use ChatML. With the tokenizer's template, {str(error).partition('. ')[0]}.")
        return "chatml"
    return None
