"""Keys of `data` whose effect depends on the files."""

import random

import pytest

from isotrain.common.errors import UserError
from isotrain.data.options.mix import shares_of
from support import write_jsonl
from support.data import corpus_of, texts_of
from support.streams import documents, flat, run

ROWS = [{"text": "one"}, {"text": "two"}]


@pytest.fixture
def file(tmp_path):
    return write_jsonl(tmp_path / "data" / "rows.jsonl", ROWS)


@pytest.mark.parametrize(
    ("key", "split", "remedy"),
    [
        ("data__split", "train[:50%]", "set train.num_train_epochs to a fraction"),
        ("data__split", "train+test", "list their files"),
        ("data__split", "nonsense", "data.split is nonsense"),
        ("data__split", "test", "Name the folder"),
        ("data__eval_split", "test[:10]", "can't slice"),
        ("data__eval_split", "nonsense", "data.eval_split is nonsense"),
    ],
)
def test_a_split_that_one_file_cannot_have_is_refused(key, split, remedy, file):
    with pytest.raises(UserError, match=remedy):
        corpus_of(file, data__eval_path=file, **{key: split})


def test_a_file_that_is_named_for_the_split_or_stands_beside_a_folder_is_read_whole(file, tmp_path):
    named = write_jsonl(tmp_path / "splits" / "val.jsonl", [{"text": "held out"}])
    write_jsonl(tmp_path / "splits" / "train.jsonl", [{"text": "other"}])
    assert texts_of(named, data__split="validation") == ["held out"]
    assert texts_of([named.parent, file], data__split="validation") == ["held out", "one", "two"]


def test_train_on_is_refused_for_rows_with_labels_of_their_own(tokens):
    with pytest.raises(UserError, match="whose labels say what is learned"):
        corpus_of(tokens, data__train_on="all")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("subset", "en"),
        ("text_unit", "paragraph"),
        ("eval_split", "test"),
        ("chat_template", "chatml"),
        ("chat_template_kwargs.enable_thinking", False),
        ("train_on", "last_turn"),
    ],
)
def test_a_key_with_nothing_to_apply_to_gets_a_warning(name, value, file, caplog):
    assert texts_of(file, data__eval_path=file) == ["one", "two"] and "does nothing" not in caplog.text
    assert texts_of(file, data__eval_path=file, **{f"data__{name}": value}) == ["one", "two"]
    warnings = [record.message for record in caplog.records if "does nothing" in record.message]
    assert warnings and all(text.startswith(f"data.{name.partition('.')[0]} does nothing") for text in warnings)


@pytest.mark.parametrize("card", ["", "---\nconfigs:\n- config_name: fr\n  data_files: rows.jsonl\n---\n"])
def test_a_folder_that_lacks_the_subset_gets_a_warning(card, file, caplog):
    (file.parent / "README.md").write_text(card)
    assert texts_of(file.parent, data__subset="fr" if card else "data") == ["one", "two"]
    assert "does nothing" not in caplog.text
    assert texts_of(file.parent, data__subset="en") == ["one", "two"]
    assert f"data.subset does nothing here, since {file.parent} has no such subset" in caplog.text


def test_scaling_ordinary_weights_changes_no_share_by_a_bit():
    rng = random.Random(0)
    for _ in range(1000):
        weights = [rng.random() * 10 ** rng.randint(-9, 18) for _ in range(3)]
        assert shares_of(weights) == [weight / sum(weights) for weight in weights]


@pytest.mark.parametrize(("weight", "unit"), [(1e308, "rows"), (1e308, "tokens"), (5e-324, "tokens")])
def test_equal_weights_of_any_size_are_an_even_mix(weight, unit, tmp_path):
    rng = random.Random(0)
    paths = [write_jsonl(tmp_path / f"{first}.jsonl", documents(range(first, first + 200), rng)) for first in (0, 500)]

    def rows_drawn(weights):
        settings = {"data__weights": weights, "data__weights_by": unit, "data__max_seq_len": 64}
        return flat(run(*corpus_of(paths, train__max_steps=8, **settings), limit=8))

    drawn = rows_drawn([weight, weight])
    assert sum(name < 500 for name in drawn) / len(drawn) == pytest.approx(0.5, abs=0.1)
    assert drawn == rows_drawn([1, 1])
