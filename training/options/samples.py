"""Sample answers at each evaluation: the model's likeliest continuation of a few prompts.

All ranks decode the same prompts in step, through the sharded model itself, so no rank needs a whole copy of it.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from isotrain.checkpoint.edges.assets import stop_ids_of
from isotrain.common.errors import RowError, UserError, brief
from isotrain.common.metrics_file import Line
from isotrain.configs.schema import Config
from isotrain.data.batch import IGNORED, Ints, Sample
from isotrain.data.edges.corpus import Corpus
from isotrain.data.files.manifest import Manifest
from isotrain.data.rows.messages import Chat
from isotrain.data.rows.template import RenderedText
from isotrain.modeling.model import ForwardPath, Model
from isotrain.parallel.sharding import reshard
from isotrain.training.edges.stopping import MustStop, Stopped
from isotrain.training.rl.cache import OpenCache, choose_cache
from isotrain.training.rl.rollout import Rollout, Token

log = logging.getLogger(__name__)

_SHOWN_SAMPLES = 4  # samples.jsonl has them all, in full
_SHOWN_CHARACTERS = 200
_MAX_GATHERED_SHARE = 0.1  # of a GPU's memory; up to this, `kept_gathered` holds all the blocks
_AT_ONCE = 8  # prompts, which bounds the cache's memory
_DOCUMENT_START = 32  # tokens of plain text that serve as its prompt


@dataclass
class _Question:
    """A prompt's tokens, and what is shown beside its answer."""

    ids: Ints
    columns: Line


class SampleWriter:
    """Answers `train.sample_prompts`, and the first `train.sample_eval_rows` of each evaluation set."""

    def __init__(self, config: Config, corpus: Corpus, model: Model) -> None:
        self.corpus, self.model = corpus, model
        self.max_new_tokens = config.train.sample_max_new_tokens
        self.stop_ids = stop_ids_of(config.model, model.lm.config, corpus.stop_ids)
        self.questions = model.world.on_main(lambda: self._find_questions(config))
        self.open_cache: OpenCache | None = None
        self.path: ForwardPath = model.path  # the one that the cache needs

    def _find_questions(self, config: Config) -> list[_Question]:
        questions = [self._from_text(text) for text in config.train.sample_prompts]
        for name, manifest in self.corpus.eval_sets.items():
            questions += self._from_eval_set(name, manifest, config.train.sample_eval_rows)
        return questions

    def _from_text(self, text: str) -> _Question:
        """Makes a user's message of the text if the run trains on chats. Otherwise the model continues it."""
        corpus, tokenizer = self.corpus, self.corpus.text_tokenizer
        rendered = RenderedText(text, [])
        bos = tokenizer.bos
        if corpus.trains_on_chats:
            chat = Chat([{"role": "user", "content": text}], getattr(corpus.encoder, "tools", []))
            try:
                rendered = corpus.encoder.render(chat, Counter(), prompt=True)
            except RowError as error:
                raise UserError(f"train.sample_prompts: for {brief(text)}, {error}.") from None
            bos = []
        ids = next(tokenizer.tokenize([rendered]))[0].tolist()
        if ids[: len(bos)] != bos:
            ids = bos + ids
        if not 0 < len(ids) < corpus.config.max_seq_len:
            raise UserError(
                f"train.sample_prompts: {brief(text)} takes {len(ids):,} tokens. A prompt needs at least one, and "
                f"fewer than data.max_seq_len ({corpus.config.max_seq_len:,})."
            )
        return _Question(np.array(ids, np.int64), {"prompt": text})

    def _from_eval_set(self, name: str, manifest: Manifest, count: int) -> list[_Question]:
        samples_by_row = (self.corpus.encode([row], Counter(), for_training=False)[0] for row in manifest.records())
        questions = []
        for samples in itertools.islice(filter(None, samples_by_row), count):
            prompt, expected = _split(samples[0].sequences()[0])
            columns = {"set": name, "prompt": self._decode(prompt.tolist())}
            if len(expected):
                columns["expected"] = self._decode_answer(expected[: self.max_new_tokens].tolist())
            questions.append(_Question(prompt, columns))
        return questions

    @torch.no_grad()
    def write(self, must_stop: MustStop) -> list[Line]:
        """Returns a line of samples.jsonl for each prompt. Every rank calls this, with the model in evaluation mode."""
        rollouts = []
        for question in self.questions:
            room = self.corpus.config.max_seq_len - len(question.ids)
            rollouts.append(Rollout(question.ids, min(self.max_new_tokens, room), seed=0))

        model, training_path = self.model, self.model.path
        model.use(self.path)
        with torch.compiler.set_stance("force_eager"), kept_gathered(model, model.dtype, model.world.device_memory):
            for start in range(0, len(rollouts), _AT_ONCE):
                model(partial(self._complete, rollouts[start : start + _AT_ONCE], must_stop))
        model.use(training_path)
        if must_stop():
            raise Stopped

        lines = []
        for question, rollout in zip(self.questions, rollouts, strict=True):
            is_cut = rollout.ids[-1] not in self.stop_ids
            lines.append(question.columns | {"answer": self._decode_answer(rollout.ids), "is_cut": is_cut})
        return lines

    def _complete(self, running: list[Rollout], must_stop: MustStop) -> None:
        model = self.model
        if self.open_cache is None:
            self.open_cache = choose_cache(model)
            self.path = model.path
        cache = self.open_cache(running)
        while running and not must_stop():
            likeliest = model.logits(cache.feed(running), temperature=1.0).argmax(-1).tolist()
            # A rank that rounded otherwise could end sooner, and leave the others waiting in a layer.
            for rollout, token in zip(running, model.world.broadcast(likeliest), strict=True):
                rollout.tokens.append(Token(token))
            running = [rollout for rollout in running if rollout.room and rollout.tokens[-1].id not in self.stop_ids]

    def _decode_answer(self, ids: list[int]) -> str:
        return self._decode(ids[:-1] if ids[-1] in self.stop_ids else ids)

    def _decode(self, ids: list[int]) -> str:
        return str(self.corpus.text_tokenizer.backend.decode(ids, skip_special_tokens=False))


def _split(sample: Sample) -> tuple[Ints, Ints]:
    """Returns a sample's prompt, and its first answer. RL's samples have none, and plain text has no prompt."""
    is_target = sample.labels != IGNORED
    if not is_target.any():
        return sample.ids, sample.ids[:0]
    start = int(is_target.argmax())
    if is_target[1:].all():
        start = min(_DOCUMENT_START, len(sample) // 2)
    start = max(start, 1)
    length = int(np.append(is_target[start:], False).argmin())
    return sample.ids[:start], sample.ids[start : start + length]


@contextmanager
def kept_gathered(model: nn.Module, dtype: torch.dtype, device_memory: float) -> Iterator[None]:
    """Gathers a small model once for all the forward passes in the block, as when it decodes token by token."""
    blocks = getattr(model, "resharding_blocks", [])
    weights = sum(parameter.numel() for parameter in nn.ModuleList(blocks).parameters())
    if weights * dtype.itemsize > _MAX_GATHERED_SHARE * device_memory:
        blocks = []
    for block in blocks:
        block.set_reshard_after_forward(False, recurse=False)
    try:
        yield
    finally:
        for block in blocks:
            block.set_reshard_after_forward(True, recurse=False)
        reshard(model)


def show_samples(samples: Sequence[Line]) -> None:
    for sample in samples[:_SHOWN_SAMPLES]:
        prompt, answer = _one_line(sample["prompt"]), _one_line(sample["answer"])
        if len(prompt) > _SHOWN_CHARACTERS:
            prompt = "..." + prompt[-_SHOWN_CHARACTERS:]
        if len(answer) > _SHOWN_CHARACTERS or sample["is_cut"]:
            answer = answer[:_SHOWN_CHARACTERS] + "..."
        log.info(f"  Prompt: {prompt}\n  Answer: {answer}")


def _one_line(text: str) -> str:
    return " ".join(text.split())
