"""A row is read as what it is. With a model's own template, transformers' tokenizer is the reference."""

import json

import pytest
from tokenizers import processors
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from isotrain.common.errors import UserError
from support import SAMPLE, quick_only, real_data, write_jsonl
from support.data import learned, samples_of, texts_of, write
from support.models import save_tiny_model
from support.ranks import attempt
from support.reference import base_settings
from support.templates import TULU, assistant, save_stock_tokenizer, user

KINDS = ["jsonl", "csv", "parquet"]
FERRY = [user("Is the ferry on?"), assistant("Yes.")]


def save_tokenizer(folder, template):
    tokenizer = AutoTokenizer.from_pretrained(SAMPLE)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def refusal(path, **more):
    with pytest.raises(UserError) as error:
        samples_of(path, **more)
    return str(error.value)


def assert_as_transformers(chats, tokenizer, folder, kind="jsonl", **more):
    path = write(folder / "data", kind, [{"messages": messages} for messages in chats])
    samples, _, ours = samples_of(path, model__config_path=folder, data__max_seq_len=100_000, **more)
    assert [sample.ids.tolist() for sample in samples] == tokenizer.apply_chat_template(chats, return_dict=False)
    assert len(ours) == len(tokenizer)
    return learned(samples[0], ours)


@pytest.mark.parametrize("choice", [None, "auto", "a copy"])
def test_tags_that_a_model_has_learned_as_plain_text_stay_text(choice, tmp_path):
    tokenizer = save_tokenizer(tmp_path, TULU)
    choice = tmp_path / "chat_template.jinja" if choice == "a copy" else choice
    assert (
        assert_as_transformers([FERRY * 2], tokenizer, tmp_path, data__chat_template=choice)
        == ["Yes.<|endoftext|>"] * 2
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("content", ["", None])
def test_keys_and_roles_that_only_the_template_knows_reach_it(content, kind, tmp_path):
    tokenizer = save_stock_tokenizer(tmp_path, "olmo3_instruct")
    chat = [
        {"role": "system", "content": "Use the tools.", "functions": '[{"name": "tide"}]'},
        FERRY[0],
        assistant(content, function_calls='tide(port="Oban")'),
        {"role": "environment", "content": "At noon"},
        FERRY[1],
    ]
    call, _ = assert_as_transformers([chat], tokenizer, tmp_path, kind)
    assert call == '<function_calls>tide(port="Oban")</function_calls><|im_end|>'


@pytest.mark.parametrize("name", quick_only(["qwen3"], among=["qwen3", "llama3", "gemma3"]))
def test_real_chats_have_transformers_ids(name, tmp_path):
    lines = real_data("no_robots_test_messages.jsonl").read_bytes().splitlines()[:100]
    assert_as_transformers([json.loads(x)["messages"] for x in lines], save_stock_tokenizer(tmp_path, name), tmp_path)


def test_a_tokenizer_that_gives_other_ids_than_its_backend_is_refused_at_start_up(tmp_path, monkeypatch):
    save_tokenizer(tmp_path, TULU)
    call = PreTrainedTokenizerBase.__call__

    def changing_one_word(self, text, **more):
        return call(self, text.replace("ferry", "boat"), **more)

    monkeypatch.setattr(PreTrainedTokenizerBase, "__call__", changing_one_word)
    path = write_jsonl(tmp_path / "chats.jsonl", [{"messages": FERRY}])
    assert "line 1: the chat's tokens differ" in refusal(path, model__config_path=tmp_path, data__skip_bad_rows=True)


def test_a_format_in_a_variable_gets_the_recipes_date(tmp_path):
    save_tokenizer(tmp_path, "{% set name = '%A %-d %B %Y' %}{{ strftime_now(name) }}. " + TULU)
    path = write_jsonl(tmp_path / "chats.jsonl", [{"messages": FERRY}])
    (text,) = texts_of(path, model__config_path=tmp_path, data__template_date="2020-02-03")
    assert text.startswith("Monday 3 February 2020. <|user|>")


def test_a_document_begins_with_all_that_the_tokenizer_puts_before_text(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SAMPLE)
    tokenizer.add_tokens(["[gMASK]", "<sop>"], special_tokens=True)
    special = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("[gMASK]", "<sop>")]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "[gMASK] <sop> $A", special_tokens=special
    )
    tokenizer.save_pretrained(tmp_path)
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": "A kettle."}, {"text": "[gMASK]<sop>A kettle."}])
    assert texts_of(path, model__config_path=tmp_path) == ["[gMASK]<sop>A kettle."] * 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("more", "labels"),
    [
        ({"label_mask": [False, False, True, True]}, [7, 8]),
        ({"attention_mask": [1.0, 1.0, 1.0, 0.0], "special_tokens_mask": [1, 0, 0, 0]}, [5, 6, 7]),
    ],
)
def test_masks_that_are_read(more, labels, kind, tmp_path):
    (sample,), _, _ = samples_of(write(tmp_path, kind, [{"input_ids": [5, 6, 7, 8]} | more]))
    assert sample.labels[sample.labels != -100].tolist() == labels


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, 8]}, "shifted by one"),
        ({"input_ids": [5, 6, 7], "labels": [-100, 7, 8]}, "shifted by one"),
        ({"input_ids": [5, 6, 7], "response_mask": [0, 1, 1]}, "'response_mask' seems to say what is learned"),
        ({"input_ids": [5, 6, 7], "target_ids": [6, 7, 8]}, "'target_ids' seems to say what is learned"),
        ({"messages": FERRY, "loss_mask": [0, 0]}, "'loss_mask' seems to say what is learned"),
        ({"messages": [FERRY[0], assistant("Yes.", mask=True)]}, "'mask' seems to say what is learned"),
        ({"prompt": "Review: dull. Mood?", "completion": " negative", "label": 0}, "as for KTO, or be a class"),
    ],
)
def test_what_may_be_a_mask_or_a_mark_is_refused_and_never_skipped(row, words, kind, tmp_path):
    assert words in refusal(write(tmp_path, kind, [row]), data__skip_bad_rows=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_weight_beside_a_document_is_about_something_else(kind, tmp_path):
    rows = [{"text": "A kettle.", "weight": weight} for weight in (2.5, 0.0)]
    assert texts_of(write(tmp_path, kind, rows)) == ["A kettle."] * 2


def test_numbers_are_not_learned_as_text_unasked(tmp_path):
    lists, scalars = [{"tokens": [54, 260, 223]}], [{"tokens": 54}, {"tokens": 260}]
    for path in (write(tmp_path, "csv", lists), write(tmp_path, "parquet", scalars), write(tmp_path, "tsv", scalars)):
        assert "tokens holds only numbers" in refusal(path, data__text_keys="tokens")
    for path, kind in [(tmp_path / "rows.csv", "tokenized"), (write(tmp_path, "jsonl", lists), "auto")]:
        (sample,), _, _ = samples_of(path, data__text_keys="tokens", data__data_type=kind)
        assert sample.ids.tolist() == [54, 260, 223]
    prose = write(tmp_path, "json", [{"tokens": text} for text in ("1984", "A novel.", "By Orwell.")])
    assert texts_of(prose, data__text_keys="tokens") == ["1984", "A novel.", "By Orwell."]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("position", [0, 100])
def test_one_text_that_looks_like_messages_is_read_as_its_file_is(position, kind, tmp_path):
    texts = [f"print({number})" for number in range(100)]
    texts.insert(position, json.dumps(FERRY))
    assert texts_of(write(tmp_path, kind, [{"content": text} for text in texts])) == texts
    samples, _, tokenizer = samples_of(write(tmp_path, kind, [{"question": "Code?", "answer": x} for x in texts], "qa"))
    assert learned(samples[position], tokenizer) == [texts[position] + "<|im_end|>"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_place_for_an_image_is_refused_before_the_weights_load(kind, tmp_path):
    chat = {"messages": [user("<image>\nWhat is this?"), assistant("A ferry.")]}
    assert len(texts_of(write(tmp_path, kind, [chat], "about_html"))) == 1
    model = save_tiny_model(tmp_path / "model")
    path = write(tmp_path, kind, [chat | {"image_path": "ferry.png"}])
    outcome = attempt(base_settings(model, path, train__checkpoint__output_dir=tmp_path / "run"))
    outcome.assert_refused("has <image>", "image_path")
    assert "Checking the fast path" not in outcome.output


@pytest.mark.parametrize("first", ["Once.\n\nThen.", "Long ago.\n" * 9000 + "The end."], ids=["short", "long"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_stories_that_end_in_a_line_with_eos_are_one_document_each(first, line_end, tmp_path):
    (tmp_path / "a.txt").write_bytes(
        f"{first}\n<|endoftext|>\nAgain.\nMore.\n<|endoftext|>\n".replace("\n", line_end).encode()
    )
    assert texts_of(tmp_path / "a.txt", data__max_seq_len=100_000) == [first, "Again.\nMore."]
