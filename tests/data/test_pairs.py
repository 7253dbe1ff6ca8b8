from collections import Counter

import pytest

from isotrain.common.errors import UserError
from isotrain.configs import DPOConfig
from isotrain.data import PairEncoder
from isotrain.tasks.cli import main
from support import SAMPLE, real_data, write_jsonl
from support.data import learned, write
from support.reference import open_corpus

SYSTEM, ASKED = {"role": "system", "content": "Be brief"}, {"role": "user", "content": "Capital?"}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("It is Paris", "It is Rome"))


def pairs_of(path, **settings):
    _, corpus = open_corpus({"model.config_path": SAMPLE, "data.train_path": path} | settings, PairEncoder, DPOConfig)
    counts, records = Counter(), list(corpus.sources[0].records())
    return [x for samples in corpus.encode(records, counts) for x in samples], +counts, corpus.tokenizer


@pytest.mark.parametrize("container", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [SYSTEM, ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [SYSTEM, ASKED, GOOD], "rejected": [SYSTEM, ASKED, BAD]},
        {
            "prompt": "Capital?",
            "chosen": [SYSTEM, ASKED, GOOD],
            "rejected": [SYSTEM, ASKED, BAD],
            "messages": [ASKED, GOOD],
        },
        {"prompt": [SYSTEM, ASKED], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"messages": [SYSTEM, ASKED], "chosen": GOOD, "rejected": BAD},
        {"messages": [SYSTEM, ASKED, GOOD], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [SYSTEM, ASKED, BAD], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"system": "Be brief", "question": "Capital?", "chosen": "It is Paris", "rejected": "It is Rome"},
        {"input": {"messages": [SYSTEM, ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {
            "conversations": [{"from": "system", "value": "Be brief"}, {"from": "human", "value": "Capital?"}],
            "chosen": {"from": "gpt", "value": "It is Paris"},
            "rejected": {"from": "gpt", "value": "It is Rome"},
        },
    ],
)
def test_every_spelling_gives_one_prompt_with_two_children(row, container, tmp_path):
    (pair,), _, tokenizer = pairs_of(write(tmp_path, container, [row]))
    prompt = tokenizer.apply_chat_template([SYSTEM, ASKED], add_generation_prompt=True)["input_ids"]
    assert pair.ids[: -sum(pair.children)].tolist() == prompt
    assert [learned(x, tokenizer) for x in pair.sequences()] == [["It is Paris<|im_end|>"], ["It is Rome<|im_end|>"]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What is the ", "chosen": "capital", "rejected": "#1"},
        {"prompt": "What is the ", "chosen": "What is the capital", "rejected": "What is the #1"},
        {"chosen": "What is the capital", "rejected": "What is the #1"},
    ],
)
def test_tokens_that_merge_across_the_prompts_end_lose_no_text(row, tmp_path):
    (pair,), _, tokenizer = pairs_of(write_jsonl(tmp_path / "a.jsonl", [row]))
    for sequence, answer in zip(pair.sequences(), ("capital", "#1"), strict=True):
        assert sequence.ids.tolist() == [*tokenizer.encode("What is the " + answer), tokenizer.eos_token_id]
        assert learned(sequence, tokenizer)[0].strip() == answer + "<|endoftext|>"


@pytest.mark.parametrize("repeats", [0, 1])
def test_sides_that_hold_only_the_last_question_keep_the_turns_before_it(repeats, tmp_path):
    again = {"role": "user", "content": "Sure?"}
    row = {"prompt": [ASKED, BAD, *[again] * repeats], "chosen": [again, GOOD], "rejected": [again, BAD]}
    (pair,), _, tokenizer = pairs_of(write_jsonl(tmp_path / "a.jsonl", [row]))
    prompt = tokenizer.apply_chat_template([ASKED, BAD, again], add_generation_prompt=True)["input_ids"]
    assert pair.ids[: -sum(pair.children)].tolist() == prompt


def test_sides_whose_prompts_differ_slightly_do_not_get_it_twice(tmp_path):
    row = {"prompt": "Capital?", "chosen": [ASKED, GOOD], "rejected": [ASKED | {"content": "Capital? "}, BAD]}
    (pair,), _, tokenizer = pairs_of(write_jsonl(tmp_path / "a.jsonl", [row]))
    assert [tokenizer.decode(x.ids).count("Capital?") for x in pair.sequences()] == [1, 1]


def test_a_system_prompt_beside_plain_text_is_not_lost(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"system": "Be brief", "prompt": "Q", "chosen": "A", "rejected": "B"}])
    with pytest.raises(UserError, match="no place for the row's system"):
        pairs_of(path)
    (pair,), _, tokenizer = pairs_of(path, **{"data.data_type": "conversation"})
    assert "Be brief" in tokenizer.decode(pair.ids)


def test_long_and_identical_pairs_are_dropped_and_counted(tmp_path):
    rows = [{"prompt": "zz", "chosen": "z" * a, "rejected": "x" * b} for a, b in [(7, 7), (8, 1), (0, 0)]]
    pairs, counts, _ = pairs_of(write_jsonl(tmp_path / "a.jsonl", rows), **{"data.max_seq_len": 10})
    assert [x.children for x in pairs] == [(8, 8)] and counts == {"too_long": 1, "lost_tokens": 15, "identical": 1}


def test_a_chat_pair_with_no_prompt_is_an_error(tmp_path):
    with pytest.raises(UserError, match="line 1: the pair has no prompt"):
        pairs_of(write_jsonl(tmp_path / "a.jsonl", [{"chosen": [GOOD], "rejected": [BAD]}]))


@pytest.mark.parametrize("section", [[], ["--dpo.beta", "0.2"]])
def test_inspect_shows_pairs(section, tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}])
    assert main(["inspect", f"model.config_path={SAMPLE}", f"data.train_path={path}", *section]) == 0
    assert (
        "[chosen]\n\u27e6It is Paris<|im_end|>\u27e7\n[rejected]\n\u27e6It is Rome<|im_end|>\u27e7"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        pytest.param("dpo_mix_sharegpt_en.json", 300, marks=pytest.mark.e2e),
        pytest.param("orca_dpo_openai_format.jsonl", 284, marks=pytest.mark.e2e),
        ("ultrafeedback_16_implicit_prompt.jsonl", 16),
    ],
)
def test_real_files_lose_no_pair(name, rows):
    pairs, counts, _ = pairs_of(real_data(name), **{"data.max_seq_len": 10**6})
    assert len(pairs) + counts["identical"] == rows and counts.keys() <= {"identical"}
