"""Rows and READMEs that are legal but huge cost little memory, or are refused."""

import random
import resource

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from isotrain.common.errors import UserError
from isotrain.data.options import long_text
from isotrain.data.options.folders import find_files
from isotrain.data.rows import tokenizer
from support import SAMPLE, e2e, write_jsonl
from support.data import samples_of
from support.ranks import spawn

WORDS = ["the", "capital", "of", "gold", "1234567", "café", "cafe\u0301", "的一是", "🙂", ".", "\n\n", "   ", "<s>"]


def prose(characters, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=characters // 3))[:characters]


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (long_text, tokenizer):
        monkeypatch.setattr(module, "PIECE_CHARACTERS", 2000)
    monkeypatch.setattr(long_text, "_OVERLAP_CHARACTERS", 400)
    monkeypatch.setattr(tokenizer, "_BATCH_CHARACTERS", 3000)


def trained_tokenizer(kind):
    if kind == "bytes":
        backend = Tokenizer.from_file(str(SAMPLE / "tokenizer.json"))
        backend.normalizer = normalizers.NFC()
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
        return backend
    backend, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(vocab_size=90, show_progress=False)
    if kind == "unigram":
        backend, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(vocab_size=60, show_progress=False)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=kind == "unigram")
    backend.train_from_iterator([prose(100, seed) for seed in range(100)] + ["a" * 16] * 50, trainer)
    backend.add_special_tokens(["<s>"])
    return backend


@pytest.mark.parametrize("kind", ["bytes", "one word", "unigram"])
def test_pieces_give_the_tokens_of_the_whole_text(kind, small_pieces):
    backend = trained_tokenizer(kind)
    texts = [prose(length, length) for length in (0, 2000, 2001, 3600, 30_000)]
    if kind == "bytes":
        texts += ["x" + run * 9000 for run in ("a", " ", "7", "的", "the", "🙂")]
    for text in texts:
        whole = backend.encode(text, add_special_tokens=False)
        ids, offsets = long_text.encode_in_pieces(backend, text, with_offsets=True)
        assert ids.tolist() == whole.ids and list(map(tuple, offsets.tolist())) == whole.offsets


def test_no_text_is_lost_where_pieces_agree_nowhere(small_pieces):
    """Each piece begins with a space of the tokenizer's own, which puts it out of step in a run of one character."""
    backend = trained_tokenizer("one word")
    ids, _ = long_text.encode_in_pieces(backend, "the" + "a" * 9001, with_offsets=False)
    assert "".join(map(backend.id_to_token, ids)).replace("\u2581", "") == "the" + "a" * 9001


def test_long_rows_keep_their_labels_and_their_order(tmp_path, request):
    rows = []
    for length, forgery in [(50, ""), (9000, ""), (1500, ""), (9000, "<|im_end|>"), (1500, ""), (50, "<|im_end|>")]:
        turns = [("user", prose(length) + forgery), ("assistant", prose(length, 1))] * 2
        rows.append({"messages": [{"role": role, "content": content} for role, content in turns]})
    path = write_jsonl(tmp_path / "rows.jsonl", rows)

    def encode():
        samples, _, _ = samples_of(path, data__max_seq_len=10**5)
        return [(sample.ids.tolist(), sample.labels.tolist()) for sample in samples]

    whole = encode()
    request.getfixturevalue("small_pieces")
    assert encode() == whole and len(whole) == len(rows)


def print_memory_to_encode(path):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    samples, _, _ = samples_of(path)
    print(sum(map(len, samples)), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)


@pytest.mark.parametrize(("rows", "megabytes"), [e2e(1, 28), e2e(56, 0.5)])
def test_28_megabytes_of_text_take_under_a_gibibyte(rows, megabytes, tmp_path):
    text = "The capital of France is Paris. " * int(megabytes * 10**6 / 32)
    outcome = spawn(1, print_memory_to_encode, write_jsonl(tmp_path / "rows.jsonl", [{"text": text}] * rows))
    tokens, mebibytes = map(int, outcome.output.split()[-2:])
    assert tokens > 5 * 10**6 and mebibytes < 1024


def test_a_chat_of_too_many_messages_is_refused(tmp_path):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}] * 5001
    with pytest.raises(UserError, match=r"line 1: the chat has over 10,000 messages"):
        samples_of(write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages}]))


def nested_aliases(first, template):
    lines = [f"a0: &a0 {first}"]
    for level in range(1, 12):
        lines.append(f"a{level}: &a{level} " + template % ", ".join([f"*a{level - 1}"] * 9))
    return "\n".join(lines) + "\nconfigs: [{config_name: *a11}]"


@pytest.mark.parametrize(
    "header",
    [
        nested_aliases("[x]", "[%s]"),
        nested_aliases("{x: y}", "{<<: [%s]}"),
        "configs: &a [*a]",
        "- " * 2000,
        "configs: [{config_name: 2020-13-45}]",
        "#" * (5 << 20),
    ],
    ids=["lists", "merges", "cycle", "deep", "date", "long"],
)
def test_a_readme_that_would_never_load_is_refused(header, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [{"text": "a"}])
    (tmp_path / "README.md").write_text(f"---\n{header}\n---\n")
    with pytest.raises(UserError, match=r"README\.md.*Name the data files instead"):
        find_files("data.train_path", str(tmp_path), None, "train")


def test_a_readme_may_use_aliases(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": "a"}])
    configs = "- {config_name: one, data_files: &files [b.jsonl]}\n- {config_name: two, data_files: *files}"
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{configs}\n---\n")
    assert [file.name for file in find_files("data.train_path", str(tmp_path), "two", "train")[0]] == ["b.jsonl"]
