"""What start-up learns from the first rows of some files: their format, and whether they need a chat template."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from isotrain.common.errors import Misread, RowError, UserError, printable
from isotrain.data.edges.ranks import Ranks
from isotrain.data.encoder import Encoder
from isotrain.data.files.container import Record
from isotrain.data.rows.formats import Document, Tokens
from isotrain.data.rows.messages import Chat, other_keys

if TYPE_CHECKING:
    from isotrain.data.edges.corpus import Corpus

log = logging.getLogger(__name__)

_CHECKED_ROWS = 8  # of each source, against transformers' template
_MOST_NAMES = 12
_KIND_NAMES = {Chat: "chats", Document: "plain text", Tokens: "token ids"}

Example = Document | Chat | Tokens
Names = dict[str, None]  # a set that keeps its order


@dataclass
class Survey:
    # These three are of the training data, and the rest of the evaluation sets too.
    kinds: set[type] = field(default_factory=set)  # of its examples
    endings: list[int] = field(default_factory=list)  # the special tokens that its tokenised rows end their targets on
    format: str = ""  # a phrase that says what its rows are, and which columns they use
    has_chats: bool = False
    columns: Names = field(default_factory=dict)
    unused_columns: Names = field(default_factory=dict)
    message_keys: Names = field(default_factory=dict)  # those that only a template could use

    def add(self, corpus: "Corpus", records: Iterable[Record]) -> list[Example]:
        """Returns the rows' examples. One that can't be parsed is passed over, and reported by the stream."""
        examples: list[Example] = []
        for record in records:
            self.unused_columns |= dict.fromkeys(record.container.unread_columns)
            is_parsed = False
            try:
                self.columns |= dict.fromkeys(record.decode())
                row, texts, extra = corpus.encoder.parse_record(record)
                examples += [extra] if isinstance(extra, Tokens) else texts
                is_parsed = True
                if corpus.encoder.screen(row, texts, Counter()):
                    self.unused_columns |= dict.fromkeys(corpus.encoder.unused_columns(row))
                    for message in itertools.chain(*(text.messages for text in texts if isinstance(text, Chat))):
                        has_name = "name" in message and message["role"] != "tool"
                        self.message_keys |= dict.fromkeys(["name"] * has_name + list(other_keys(message)))
            except RowError as error:
                if is_parsed or isinstance(error, Misread):
                    corpus.encoder.refuse_unless_skipped(record, error)
        self.has_chats |= any(isinstance(example, Chat) for example in examples)
        return examples

    def describe_unused(self, encoder: Encoder) -> list[str]:
        columns = [name for name in self.unused_columns if name]
        keys = [name for name in self.message_keys if name not in encoder.text_tokenizer.message_keys]
        phrases = []
        for what, names in ((encoder.unread_phrase, columns), ("message keys not used", keys)):
            listed = ", ".join(printable(name[:40]).replace("\n", " ") for name in names[:_MOST_NAMES])
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            if names:
                phrases.append(f"{what}: {listed}{more}")
        return phrases


def take(corpus: "Corpus") -> Survey:
    survey = Survey()
    for source in corpus.sources:
        examples = survey.add(corpus, corpus.first_rows(source))
        survey.kinds.update(map(type, examples))
        tokenized = [example for example in examples if isinstance(example, Tokens)]
        last_targets = Counter(token for example in tokenized for token in example.targets[-1:].tolist())
        for token, count in last_targets.most_common(1):
            added = corpus.tokenizer.added_tokens_decoder.get(token)
            if 2 * count > len(tokenized) and added and added.special:
                survey.endings.append(token)
    kinds = " and ".join(name for kind, name in _KIND_NAMES.items() if kind in survey.kinds) or "rows"
    used = [name for name in survey.columns if name not in survey.unused_columns]
    survey.format = f"{kinds} from the columns {', '.join(used)}"
    for eval_set in corpus.eval_sets.values():
        survey.add(corpus, corpus.first_rows(eval_set))
    return survey


def set_up_chats(corpus: "Corpus", ranks: Ranks) -> tuple[bool, list[int]]:
    """Gives the tokenizer a template if any row needs it. Returns whether training does, and its stop tokens."""
    config, survey, tokenizer = corpus.config, corpus.survey, corpus.text_tokenizer
    # Tokenised rows that end on a token other than EOS were chats, so the export needs the recipe's template.
    has_turn_endings = any(token != corpus.tokenizer.eos_token_id for token in survey.endings)
    trains_on_chats = Chat in survey.kinds or (config.chat_template not in (None, "auto") and has_turn_endings)
    tokenizer.template_tokens = corpus.decisions.added_tokens
    if trains_on_chats or survey.has_chats:
        if config.chat_template == "auto":
            from isotrain.data.options.auto_template import choose_template

            tokenizer.template_choice = ranks.on_main(lambda: choose_template(corpus))
        tokenizer.enable_chats(trains_on_chats)
        ranks.on_main(lambda: _check_template(corpus))
    else:
        _check_keys_without_chats(corpus)
    corpus.decisions.added_tokens = tokenizer.template_tokens

    stop_ids = list(survey.endings)
    if Document in survey.kinds:
        stop_ids.append(tokenizer.eos)
    if tokenizer.template and Chat in survey.kinds:
        stop_ids += corpus.tokenizer.convert_tokens_to_ids(tokenizer.template.stops)
    return trains_on_chats, stop_ids


def _check_template(corpus: "Corpus") -> None:
    """Holds the first chats to transformers' own ids, if they are in the form that it takes."""
    for manifest in [*corpus.sources, *corpus.eval_sets.values()]:
        for record in itertools.islice(corpus.first_rows(manifest), _CHECKED_ROWS):
            with suppress(RowError):
                row, texts, _ = corpus.encoder.parse_record(record)
                for text, given in itertools.product(texts, row.values()):
                    if isinstance(text, Chat) and not corpus.text_tokenizer.agrees_with_transformers(text, given):
                        raise UserError(
                            f"{record}: the chat's tokens differ from those of the tokenizer's apply_chat_template. "
                            "Tokenise the data with that, and give it as input_ids and labels."
                        )


def _check_keys_without_chats(corpus: "Corpus") -> None:
    """A recipe is often run on other data than it was written for, so a key with nothing to apply to is no mistake."""
    config = corpus.config
    has_labels = {"input_ids", "labels"} <= corpus.survey.columns.keys() and config.data_type in ("auto", "tokenized")
    if config.train_on != "assistant" and has_labels and not config.text_keys:
        raise UserError(
            f"data.train_on {config.train_on} can't apply to tokenised rows, whose labels say what is learned. "
            "Change the labels, or leave it out."
        )
    for name in ("chat_template", "chat_template_kwargs", "train_on"):
        if getattr(config, name) not in (None, {}, "assistant", "all"):
            log.warning(f"data.{name} does nothing here, since the data's first rows hold no chats.")
