"""The tokenizer: loading it, and turning marked text into ids and labels."""

import bisect
import datetime
import functools
import hashlib
import json
import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.utils import cached_file

from isotrain.configs.errors import UserError, reason
from isotrain.configs.loader import locate
from isotrain.configs.schema import DataConfig, ModelConfig
from isotrain.data.batch import IGNORED, Ints
from isotrain.data.rows.template import ChatTemplate, RenderedText

log = logging.getLogger(__name__)

_STAND_IN = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's own use


def load_tokenizer(config: ModelConfig) -> Any:
    choices = {
        "model.tokenizer_path": config.tokenizer_path,
        "model.lora.adapter_path": config.lora.adapter_path if _has_tokenizer(config.lora.adapter_path) else None,
        "model.model_path": config.model_path,
        "model.config_path": config.config_path,
    }
    key, path = next((key, locate(path)) for key, path in choices.items() if path)
    path = os.path.dirname(path) or "." if os.path.isfile(path) else path
    remedy = "Name a folder or a hub model with a tokenizer in model.tokenizer_path."
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=config.trust_remote_code)
    except Exception as error:  # transformers and the hub raise a dozen kinds
        raise UserError(f"{key}: can't load a tokenizer from {path}: {reason(error)}. {remedy}") from None
    # Given only a config, transformers makes a tokenizer with an empty vocabulary.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise UserError(f"{key}: {path} has no tokenizer.json. {remedy}")
    return tokenizer


def _has_tokenizer(path: str | None) -> bool:
    """An adapter's has the template and the tokens that it was trained with."""
    with suppress(OSError, ValueError):
        return bool(path and cached_file(locate(path), "tokenizer.json"))
    return False


class TextTokenizer:
    """A tokenizer as training uses it."""

    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        self.tokenizer, self.config = tokenizer, config
        bare, dressed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        self.bos = dressed[:1] if dressed[:1] != bare[:1] else []  # only where the tokenizer itself adds one
        self.backend: Tokenizer = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.template: ChatTemplate | None = None

    @functools.cached_property
    def eos(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no EOS token to end text with. Set eos_token in tokenizer_config.json.")
        return int(self.tokenizer.eos_token_id)

    def enable_chats(self) -> None:
        """Choose the template. This may add tokens, so it comes before the model is built."""
        choice = self.config.chat_template
        if choice is None and not self.tokenizer.chat_template:
            log.info("The tokenizer has no chat template, so chats use ChatML (data.chat_template chooses).")
            choice = "chatml"
        if choice is not None:
            path = Path(__file__).with_name("chatml.jinja") if choice == "chatml" else Path(locate(choice))
            try:
                self.tokenizer.chat_template = path.read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise UserError(
                    f"data.chat_template must be chatml or a Jinja file; {choice}: {reason(error)}."
                ) from None
        date = self.config.template_date
        self.template = ChatTemplate(
            self.tokenizer, datetime.date.fromisoformat(date) if date else datetime.date.today()
        )
        if self.template.added_tokens:
            log.info(f"Added the chat template's tokens to the tokenizer: {' '.join(self.template.added_tokens)}")

    def choose_padding(self) -> int:
        """transformers scores the last token that isn't padding, so that must be a token which never ends a text."""
        tokenizer = self.tokenizer
        endings = {None, tokenizer.eos_token, *(self.template.ends if self.template else ())}
        spare = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        choices = [tokenizer.pad_token, tokenizer.unk_token, *spare, "<|pad|>"]
        tokenizer.add_special_tokens({"pad_token": next(token for token in choices if token not in endings)})
        return int(tokenizer.pad_token_id)

    def fingerprints(self, with_template: bool) -> dict[str, str]:
        """Hashes of behaviour, not of files, which differ with the version of the library that wrote them."""
        probe = self.backend.encode(" The Caf\u00e9's 1234.5\n\n\tcaf\u0065\u0301  x_y", add_special_tokens=False).ids
        parts = {
            "tokenizer": [sorted(self.tokenizer.get_vocab().items()), probe, self.bos, self.tokenizer.eos_token_id],
            "chat template": self.tokenizer.chat_template if with_template else None,
        }
        return {name: hashlib.sha256(json.dumps(part).encode()).hexdigest() for name, part in parts.items()}

    def tokenize(self, texts: list[RenderedText]) -> list[tuple[Ints, Ints]]:
        """Ids and labels. A token is learned if any of it lies in a span, so no text is lost where tokens merge."""
        is_whole = [marked.spans in ([], [(0, len(marked.text))]) for marked in texts]
        encode = (
            self.backend.encode_batch_fast if all(is_whole) else self.backend.encode_batch
        )  # the first skips offsets
        results = []
        encodings = encode([marked.text for marked in texts], add_special_tokens=False)
        for marked, whole, encoding in zip(texts, is_whole, encodings, strict=True):
            if marked.trusted is not None:
                ids, encoding = self._encode_forged(marked.text, marked.trusted)
            else:
                ids = np.array(encoding.ids, np.int64)
            if whole:
                results.append((ids, ids if marked.spans else np.full_like(ids, IGNORED)))
                continue
            labels, offsets = np.full_like(ids, IGNORED), encoding.offsets
            for start, stop in marked.spans:
                first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
                last = bisect.bisect_left(offsets, stop, key=lambda offset: offset[0] - (offset[0] == offset[1]))
                if first < last and offsets[first][0] < start and ids[first] in self._added_ids:
                    first += 1  # a header's token that swallowed the white space after it
                labels[first:last] = ids[first:last]
            results.append((ids, labels))
        return results

    @functools.cached_property
    def _added_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.added_tokens_decoder)

    def _encode_forged(self, text: str, trusted: str) -> tuple[Ints, Any]:
        """Encode with a twin tokenizer that knows the delimiters under other names, which only the real ones get."""
        twin, names, true_ids = self._twin
        characters = list(text.replace(_STAND_IN, "\ufffd"))
        for match in re.finditer("|".join(map(re.escape, sorted(names, key=len, reverse=True))), trusted):
            characters[match.start() : match.end()] = names[match[0]]
        encoding = twin.encode("".join(characters), add_special_tokens=False)
        return np.array([true_ids.get(token, token) for token in encoding.ids], np.int64), encoding

    @functools.cached_property
    def _twin(self) -> tuple[Tokenizer, dict[str, str], dict[int, int]]:
        assert self.template is not None
        names = {token: _STAND_IN + token[1:] for token in self.template.delimiters}
        spec = json.loads(self.backend.to_str())
        for token in spec["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        if spec["model"]["type"] == "Unigram":  # its vocabulary could match a delimiter as an ordinary piece
            spec["model"]["vocab"] = [[names.get(piece, piece), score] for piece, score in spec["model"]["vocab"]]
        twin = Tokenizer.from_str(json.dumps(spec))
        twin_ids = twin.get_vocab()
        return twin, names, {twin_ids[token["content"]]: token["id"] for token in spec["added_tokens"]}


Codec = TextTokenizer  # the released name
