"""Opens and checks a recipe's data: its sources, and the encoder that turns their rows into samples."""

import functools
import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple

from isotrain.common.errors import Misread, RowError, UserError, printable
from isotrain.common.secrets import redact
from isotrain.common.seeds import derive_seed
from isotrain.configs.schema import Config
from isotrain.data.batch import Sample
from isotrain.data.edges.decisions import Decisions, SourceState
from isotrain.data.edges.key_checks import check_data_keys
from isotrain.data.edges.ranks import OneRank, Ranks
from isotrain.data.files.container import Record, Row, check_value
from isotrain.data.options.folders import find_files
from isotrain.data.files.manifest import Manifest, build_manifest, fingerprint_content, fingerprint_remote_content
from isotrain.data.files.storage import File
from isotrain.data.options.holdout import HoldOut, hold_out, is_held_out
from isotrain.data.order import WINDOW_BYTES, choose_readers, most_merged_bytes
from isotrain.data.rows.encoder import UNEXPECTED_CHAT, Encoder, describe_events
from isotrain.data.rows.formats import Document, Tokens
from isotrain.data.rows.messages import Chat, other_keys
from isotrain.data.rows.renderer import Renderer
from isotrain.data.rows.template import ChatTemplate, RenderedText
from isotrain.data.rows.tokenizer import TextTokenizer, load_tokenizer
from isotrain.data.rows.values import Watched

log = logging.getLogger(__name__)

TRAIN_FILES, EVAL_FILES = "files of data.train_path", "files of data.eval_path"  # the names of their fingerprints
_ROWS_FOR_TEMPLATE = 100_000  # of each source
_CHECKED_ROWS = 8  # likewise
_Example = Document | Chat | Tokens
_Unused = tuple[str, bool]  # a name, and whether it is a message's key, or else a column
_MOST_NAMES = 12
_KIND_NAMES = {Chat: "chats", Document: "plain text", Tokens: "token ids"}


class _RenderedRow(NamedTuple):
    """A row that is ready to be tokenised."""

    texts: list[RenderedText]
    extra: Any  # what `Encoder.parse` passes on to `Encoder.finish`


class _Survey(NamedTuple):
    """What the first rows of some of a manifest's files hold."""

    kinds: set[type]  # of their examples
    endings: list[int]  # see `_tokenized_ending`
    columns: list[str]
    unused: list[_Unused]


class Corpus:
    """A corpus holds the training sources, the evaluation sets, and the tokenizer and encoder for their rows.

    Making one reads only footers, and the first rows of some files, to learn whether they need a chat template.
    """

    def __init__(
        self,
        config: Config,
        encoder: Callable[[TextTokenizer, int], Encoder],
        vocab_size: int = 0,
        ranks: Ranks | None = None,
        recall: Callable[["Corpus"], Decisions] = lambda corpus: Decisions(),
    ) -> None:
        """`vocab_size` is the model's, which may be larger than the tokenizer's.

        Given the job's `ranks`, all of which then make it at the same time, the files are examined once for them all.
        Once its sources are open, `recall` gives what an earlier launch has decided about them.
        """
        self._ranks = ranks = ranks or OneRank()
        self.config = config.data
        self.tokenizer = load_tokenizer(config.model)
        self.text_tokenizer = TextTokenizer(self.tokenizer, self.config)
        self.text_tokenizer.add_special_tokens(config.model.add_special_tokens)
        self.encoder = encoder(self.text_tokenizer, max(vocab_size, len(self.tokenizer)))
        self.sources = self._open_sources(config.train.global_batch_size, ranks)
        self.decisions = recall(self)
        self.encoder.zero_label = self.decisions.zero_label
        self.text_tokenizer.template_tokens = self.decisions.added_tokens
        self._decide_order(config.train.global_batch_size, config.train.seed)
        self.source_names = _short_names(self.config.train_path, "source")  # in the metrics of a mix
        self.eval_sets = self._open_eval_sets(ranks)
        self._eval_files = _files_of(self.eval_sets.values())

        manifests = [*self.sources, *self.eval_sets.values()]
        self._surveys = ranks.on_main(lambda: [self._survey(manifest) for manifest in manifests])
        kinds: set[type] = set()
        endings: list[int] = []
        for survey in self._surveys[: len(self.sources)]:
            kinds |= survey.kinds
            endings += survey.endings

        # Tokenised rows that end on a token other than EOS were chats, so the export needs the recipe's template.
        has_turn_endings = any(token != self.tokenizer.eos_token_id for token in endings)
        self.trains_on_documents = Document in kinds
        self.trains_on_chats = Chat in kinds or (self.config.chat_template not in (None, "auto") and has_turn_endings)
        if self.trains_on_chats or any(Chat in survey.kinds for survey in self._surveys):
            if self.config.chat_template == "auto":
                self.text_tokenizer.template_choice = ranks.on_main(lambda: self._choose_template(manifests))
            self.text_tokenizer.enable_chats(self.trains_on_chats)
            ranks.on_main(lambda: self._check_template(manifests))
        self.decisions.added_tokens = self.text_tokenizer.template_tokens
        template = self.text_tokenizer.template

        # These are the tokens that training teaches the model to end on.
        self.stop_ids: list[int] = endings
        if Document in kinds:
            self.stop_ids.append(self.text_tokenizer.eos)
        if template and Chat in kinds:
            self.stop_ids += self.tokenizer.convert_tokens_to_ids(template.stops)
        self.watches_all_rows = False  # whether `unused` covers each row that is encoded, which takes longer
        self._later_unused: set[_Unused] = set()
        self.hold_outs: list[HoldOut] = []  # of each source
        self.barren_sources = ranks.on_main(self._find_barren_sources)
        check_data_keys(self)
        self._warn_about_files()
        if self.unused():
            log.info(f"In the data's first rows, {'; '.join(self.unused())}.")
        if self.config.eval_fraction:
            self._hold_out(ranks)

    def encode(self, records: Sequence[Record], counts: Counter[str], for_training: bool = True) -> list[list[Sample]]:
        """Returns each record's samples: none if it is dropped or held out, and several if it is split."""
        return self.encode_rows(records, [counts] * len(records), for_training)

    def encode_rows(
        self, records: Sequence[Record], counters: Sequence[Counter[str]], for_training: bool
    ) -> list[list[Sample]]:
        """Is `encode`, with a counter for each record."""
        rows = [self._render(record, counts, for_training) for record, counts in zip(records, counters, strict=True)]
        texts = [text for row in rows if row for text in row.texts]
        tokenized = iter(self.text_tokenizer.tokenize(texts))  # in one call, which the tokenizer runs in parallel

        samples = []
        for row, counts in zip(rows, counters, strict=True):
            encoded = list(itertools.islice(tokenized, len(row.texts))) if row else []
            samples.append(self.encoder.finish(encoded, row.extra, counts) if row else [])
        return samples

    def merged(self, source: Manifest, merged_bytes: int) -> Manifest:
        """Returns a source with its small row groups joined up to that size. Every rank calls this."""
        if source.merged_bytes == merged_bytes:
            return source
        return self._build_manifest(source.name, source.files, self._ranks, merged_bytes)

    def columns(self) -> list[str]:
        """Returns the column names in the first rows of every source and evaluation set."""
        return list(dict.fromkeys(column for survey in self._surveys for column in survey.columns))

    def unused(self) -> list[str]:
        """Returns phrases that name the columns and the message keys in those rows that training makes no use of."""
        found = dict.fromkeys(itertools.chain(*(each.unused for each in self._surveys), sorted(self._later_unused)))
        columns = [name for name, is_key in found if name and not is_key]
        keys = [name for name, is_key in found if is_key and name not in self.text_tokenizer.message_keys]
        phrases = []
        for what, names in ((self.encoder.unread_phrase, columns), ("message keys not used", keys)):
            listed = ", ".join(printable(name[:40]).replace("\n", " ") for name in names[:_MOST_NAMES])
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            if names:
                phrases.append(f"{what}: {listed}{more}")
        return phrases

    def describe_format(self) -> str:
        """Returns a phrase that says what the first rows of the training data are, and which columns they use."""
        kinds: set[type] = set()
        columns: list[str] = []
        for survey in self._surveys[: len(self.sources)]:
            kinds |= survey.kinds
            columns += [column for column in survey.columns if (column, False) not in survey.unused]
        names = [name for kind, name in _KIND_NAMES.items() if kind in kinds]
        return f"{' and '.join(names) or 'rows'} from the columns {', '.join(dict.fromkeys(columns))}"

    def describe_hold_out(self) -> str:
        held, rows = sum(part.rows for part in self.hold_outs), sum(part.source_rows for part in self.hold_outs)
        return f"{held:,} of {rows:,} rows held out"

    def fingerprints(self) -> dict[str, str]:
        """Returns hashes of what decides the data, by which a resumed run notices a change. Every rank calls this."""
        files = " ".join(source.fingerprint for source in self.sources)
        return {
            TRAIN_FILES: files + fingerprint_content(self.sources, self._ranks),
            EVAL_FILES: fingerprint_content(self.eval_sets.values(), self._ranks),
            **fingerprint_remote_content(self.sources),
            **self.text_tokenizer.fingerprints(self.trains_on_chats),
        }

    def local_files(self) -> list[str]:
        return sorted(file.url for file in _files_of(self.sources) | self._eval_files if file.is_local)

    def _open_sources(self, lanes: int, ranks: Ranks) -> list[Manifest]:
        """With `data.weights` each entry of `train_path` is a source. Without, they make one source together."""
        config = self.config
        groups = [config.train_path]
        if config.weights:
            groups = [[entry] for entry in config.train_path]
        sources = []
        for entries in groups:
            files = self._find_files("data.train_path", entries, config.split, ranks)
            merged_bytes = 0
            if config.shuffle:
                merged_bytes = most_merged_bytes(sum(file.size for file in files), lanes)
            name = ", ".join(redact(entries))
            sources.append(self._build_manifest(name, files, ranks, merged_bytes))
        return sources

    def _open_eval_sets(self, ranks: Ranks) -> dict[str, Manifest]:
        config = self.config
        eval_sets = {}
        for name, entry in zip(_short_names(config.eval_path, "eval"), config.eval_path, strict=True):
            files = self._find_files("data.eval_path", [entry], config.eval_split, ranks)
            eval_sets[name] = self._build_manifest(redact(entry), files, ranks)
        return eval_sets

    def _hold_out(self, ranks: Ranks) -> None:
        """Adds each source's held-out rows to the evaluation sets."""
        fraction = self.config.eval_fraction

        def belongs(record: Record) -> bool:
            texts, extra = self._parse(Watched(record.decode(), record.container))
            return is_held_out(texts, extra, fraction, self.decisions.holds_out_prompts)

        log.info("Reading the data once, for the rows to hold out.")
        self.hold_outs = hold_out(self.sources, fraction, belongs, ranks)
        for source_name, part in zip(self.source_names, self.hold_outs, strict=False):
            name = "held_out" if len(self.sources) == 1 else f"held_out_{source_name}"
            while name in self.eval_sets:
                name += "_"
            if part.rows:
                self.eval_sets[name] = part.manifest
            else:
                log.warning(f"data.eval_fraction holds out none of the {part.source_rows:,} rows of {source_name}.")

    def _build_manifest(self, name: str, files: Sequence[File], ranks: Ranks, merged_bytes: int = 0) -> Manifest:
        encoder = self.encoder
        return build_manifest(name, files, self.config, encoder.select, ranks, merged_bytes, encoder.side_columns)

    def _find_files(self, key: str, entries: list[str], split: str | None, ranks: Ranks) -> list[File]:
        files: list[File] = []
        for entry in entries:
            files += ranks.on_main(functools.partial(find_files, key, entry, self.config.subset, split))
        return files

    def _decide_order(self, lanes: int, seed: int) -> None:
        """A source that the run has met keeps its order, wherever the recipe lists it."""
        earlier = self.decisions.sources
        states = []
        for number, source in enumerate(self.sources):
            state = next((state for state in earlier if state.fingerprint == source.fingerprint), None)
            if state:
                earlier.remove(state)
                self.sources[number] = self.merged(source, state.merged_bytes)
            elif self.config.shuffle:
                readers = self._ranks.on_main(functools.partial(choose_readers, source, lanes))
                own_seed = derive_seed(seed, "source", number)
                state = SourceState(source.fingerprint, own_seed, readers, source.merged_bytes, smooths=readers > 1)
            else:
                state = SourceState(source.fingerprint, seed=None)
            state.eval_fraction = self.config.eval_fraction
            states.append(state)
        self.decisions.sources = states + earlier

    def _choose_template(self, manifests: list[Manifest]) -> str | None:
        """Keeps the tokenizer's own if it renders a chat of each shape that the first rows have."""
        if not self.tokenizer.chat_template:
            return None
        chats = {}
        for record in itertools.chain(*(itertools.islice(each.records(), _ROWS_FOR_TEMPLATE) for each in manifests)):
            with suppress(RowError):
                for chat in self._parse(Watched(record.decode(), record.container))[0]:
                    if isinstance(chat, Chat):
                        chats[bool(chat.tools), frozenset((each["role"], *each) for each in chat.messages)] = chat
        renderer = Renderer(self.tokenizer, None, date.today(), self.config.chat_template_kwargs)
        try:
            template = ChatTemplate(renderer, self.decisions.added_tokens)
            for chat in chats.values():
                template.render(chat, Counter(), prompt=chat.messages[-1]["role"] != "assistant")
        except UserError as error:
            log.info(f"Chats use ChatML. With the tokenizer's template, {str(error).partition('. ')[0]}.")
            return "chatml"
        return None

    def _check_template(self, manifests: list[Manifest]) -> None:
        """Holds the first chats to transformers' own ids, if they are in the form that it takes."""
        for record in itertools.chain(*(itertools.islice(each.peek(), _CHECKED_ROWS) for each in manifests)):
            with suppress(RowError):
                row = Watched(record.decode(), record.container)
                chats = [text for text in self._parse(row)[0] if isinstance(text, Chat)]
                for chat, given in itertools.product(chats, row.values()):
                    if not self.text_tokenizer.agrees_with_transformers(chat, given):
                        raise UserError(
                            f"{record}: the chat's tokens differ from those of the tokenizer's apply_chat_template. "
                            "Tokenise the data with that, and give it as input_ids and labels."
                        )

    def _survey(self, manifest: Manifest) -> _Survey:
        """Rows that can't be parsed are passed over here, and reported when the stream reaches them."""
        examples: list[_Example] = []
        columns: dict[str, None] = {}
        unused: list[_Unused] = []
        for record in manifest.peek():
            unused += [(name, False) for name in record.container.unread_columns]
            is_parsed = False
            try:
                row = Watched(record.decode(), record.container)
                columns |= dict.fromkeys(row)
                texts, extra = self._parse(row)
                examples += [extra] if isinstance(extra, Tokens) else texts
                is_parsed = True
                if self.encoder.screen(row, texts, Counter()):
                    unused += self._unused_in(row, texts)
            except RowError as error:
                if is_parsed or isinstance(error, Misread):
                    self._refuse_unless_skipped(record, error)
        endings = self._tokenized_ending(examples)
        return _Survey(set(map(type, examples)), endings, list(columns), list(dict.fromkeys(unused)))

    def _unused_in(self, row: Watched, texts: list[Document | Chat]) -> list[_Unused]:
        unused = [(name, False) for name in self.encoder.unused_columns(row)]
        for message in itertools.chain(*(text.messages for text in texts if isinstance(text, Chat))):
            if "name" in message and message["role"] != "tool":
                unused.append(("name", True))
            unused += [(name, True) for name in other_keys(message)]
        return unused

    def _find_barren_sources(self) -> set[int]:
        """Warns of each source of a mix whose first rows are all dropped. A lone one gives an error later."""
        barren = set()
        for number, source in enumerate(self.sources if len(self.sources) > 1 else []):
            counts: Counter[str] = Counter()
            with suppress(UserError):  # a broken row, which the stream will report
                if not any(self.encode([record], counts)[0] for record in source.peek()):
                    barren.add(number)
                    log.warning(
                        f"{source.name} gives nothing to learn in its first rows ({'; '.join(describe_events(counts))})"
                        ", so the other sources take its share. Check it with `isotrain inspect`, and data.max_seq_len."
                    )
        return barren

    def _tokenized_ending(self, examples: list[_Example]) -> list[int]:
        """Returns the special token that most tokenised rows end their targets on, as a list of one or none."""
        tokenized = [example for example in examples if isinstance(example, Tokens)]
        last_targets: Counter[int] = Counter()
        for example in tokenized:
            last_targets.update(example.targets[-1:].tolist())

        added_tokens = self.tokenizer.added_tokens_decoder
        for token, count in last_targets.items():
            if 2 * count > len(tokenized) and token in added_tokens and added_tokens[token].special:
                return [token]
        return []

    def _warn_about_files(self) -> None:
        trained = _files_of(self.sources)
        for manifest in self.eval_sets.values():
            shared = [container.file for container in manifest.containers if container.file in trained]
            if shared:
                log.warning(f"{shared[0]} is both trained and evaluated on, so that evaluation is not held out.")

        largest_of_each = [source.chunk(int(source.sizes.argmax())) for source in self.sources]
        largest = max(largest_of_each, key=lambda chunk: chunk.size)
        if self.config.shuffle and largest.size > WINDOW_BYTES // 2:
            log.warning(
                f"{largest.container.file} has {largest.size >> 20} MiB that can only be read in order. Its rows are "
                f"shuffled within windows of up to {WINDOW_BYTES >> 20} MiB, and resuming skips through it. "
                "Parquet with small row groups, or uncompressed JSON Lines, has neither limit."
            )

    def _check_is_evaluated(self, record: Record) -> None:
        """A template that only evaluation asked for must not serve training."""
        if record.container.file not in self._eval_files:
            raise RowError(UNEXPECTED_CHAT)

    def _parse(self, row: Row) -> tuple[list[Document | Chat], Any]:
        check_value(row)
        return self.encoder.parse(row)

    def _render(self, record: Record, counts: Counter[str], for_training: bool) -> _RenderedRow | None:
        """Returns None for a row that is held out, screened out, or broken in a recipe that allows it to be skipped."""
        fraction = self.config.eval_fraction if for_training else 0
        try:
            row = Watched(record.decode(), record.container)
            texts, extra = self._parse(row)
            if fraction and is_held_out(texts, extra, fraction, self.decisions.holds_out_prompts):
                return None
            if not self.encoder.screen(row, texts, counts):
                return None
            if not self.text_tokenizer.has_template_tokens and any(isinstance(text, Chat) for text in texts):
                self._check_is_evaluated(record)
            if self.watches_all_rows:
                self._later_unused.update(self._unused_in(row, texts))
            return _RenderedRow([self.encoder.mark(text, counts) for text in texts], extra)
        except RowError as error:
            self._refuse_unless_skipped(record, error)
            counts["broken"] += 1
            return None

    def _refuse_unless_skipped(self, record: Record, error: RowError) -> None:
        if isinstance(error, Misread):
            raise UserError(f"{record}: {error}.") from None
        if not self.config.skip_bad_rows:
            raise UserError(f"{record}: {error}. To skip such rows, set data.skip_bad_rows.") from None


def _files_of(manifests: Iterable[Manifest]) -> set[File]:
    return {container.file for manifest in manifests for container in manifest.containers}


def _short_names(entries: list[str], default: str) -> list[str]:
    """Returns a name for each evaluation set or source in the metrics. Names that would be alike are numbered."""
    stems = [_stem(redact(entry)) or default for entry in entries]
    names = []
    for number, stem in enumerate(stems, 1):
        if stems.count(stem) == 1:
            names.append(stem)
        else:
            names.append(f"{stem}_{number}")
    return names


def _stem(entry: str) -> str:
    """Returns the last part of a path or URL that has a name, without wildcards and extensions."""
    without_query = entry.partition("?")[0]
    parts = re.sub(r"[^\w/.-]", "", without_query).split("/")
    for part in reversed(parts):
        stem = part.partition(".")[0]
        if stem:
            return stem
    return ""
