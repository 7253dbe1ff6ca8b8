"""No source repeats a row while it has others left, whatever changes around it."""

import random
from collections import Counter, defaultdict

import pytest

from support import ROOT, SAMPLE, column, metrics, quick_only, real_data, write_jsonl
from support.data import corpus_of, samples_of, write
from support.ranks import attempt, train
from support.recording import learn
from support.reference import base_settings, open_corpus
from support.streams import documents, flat, next_stage, run

LOAD, RESET = "train.checkpoint.load_path", "train.checkpoint.reset_data"


def earliness(steps, source, times=1):
    """The steps by which a row of the source came once more, before another had come so many `times`."""
    seen = defaultdict(list)
    for number, (rows, _, _) in enumerate(steps):
        for name in flat([(rows, 0, None)]):
            seen[name].append(number)
    again = min((seen[name][times] for name in source if len(seen[name]) > times), default=len(steps))
    return max(seen[name][times - 1] if len(seen[name]) >= times else len(steps) for name in source) - again


def write_sources(folder, sizes, rng):
    """Returns the paths, and the rows of each that aren't dropped."""
    paths, sources = [], []
    dropped_share, longest = rng.choice([0, 0.3]), rng.choice([10, 40])
    for number, size in enumerate(sizes):
        names = range(1000 * number, 1000 * number + size)
        sources.append({name for name in names if name == names[0] or rng.random() >= dropped_share})
        rows = documents(names, rng, longest)
        rows = [row | {"label": name in sources[-1]} for name, row in zip(names, rows, strict=True)]
        container = rng.choice(["jsonl", "parquet"])
        paths.append(write(folder, container if size < 1000 else "jsonl", rows, f"s{number}"))
    return paths, sources


def random_recipe(paths, rng):
    return {
        "model.config_path": SAMPLE,
        "data.train_path": paths,
        "data.weights": [rng.randint(1, 3) for _ in paths] if len(paths) > 1 else None,
        "data.packing": rng.random() < 0.7,
        "data.max_seq_len": rng.choice([48, 128]),
        "train.global_batch_size": rng.choice([1, 3, 4, 8, 16]),
        "train.max_steps": 1000,
    }


@pytest.mark.parametrize("seed", quick_only(range(6), among=range(60)))
def test_no_row_comes_twice_before_the_others_have_come_once(seed, tmp_path):
    rng = random.Random(seed)
    paths, sources = write_sources(tmp_path, rng.choices([5, 40, 150, 300], k=rng.randint(1, 3)), rng)
    config, corpus = open_corpus(random_recipe(paths, rng))
    steps = run(config, corpus, limit=80)
    assert all(earliness(steps, source) <= 1 for source in sources)
    assert all(earliness(steps, source, times) <= 1 + (len(sources) > 1) for source in sources for times in (2, 3))
    assert {len(rows) for rows, _, _ in steps} == {config.train.global_batch_size}

    stop = rng.randrange(50)
    assert run(config, corpus, rng.randint(2, 3), limit=stop + 1) == steps[: stop + 1]
    assert run(config, corpus, rng.randint(1, 3), steps[stop][2], limit=25) == steps[stop + 1 : stop + 26]


@pytest.mark.parametrize("seed", quick_only(range(2), among=range(12)))
def test_the_same_holds_for_a_mix_by_tokens_in_which_one_source_repeats(seed, tmp_path):
    rng = random.Random(seed)
    paths, (small, _) = write_sources(tmp_path, [rng.choice([5, 40, 150]), 20_000], rng)
    config, corpus = open_corpus(random_recipe(paths, rng) | {"data.weights_by": "tokens"})
    steps = run(config, corpus, limit=60)
    assert earliness(steps, small) <= 1
    assert run(config, corpus, 3, steps[20][2], limit=20) == steps[21:41]


@pytest.mark.parametrize("seed", quick_only(range(4), among=range(30)))
def test_a_sources_place_survives_any_change_of_the_recipe(seed, tmp_path, small_windows):
    """Rows are left out of a later recipe's first pass exactly if an earlier one has learned them."""
    rng = random.Random(seed)
    paths, sources = write_sources(tmp_path, [rng.choice([300, 900]) for _ in range(3)], rng)
    config, corpus = open_corpus(random_recipe(paths, rng))
    seen = []
    for _ in range(3):
        steps = run(config, corpus, rng.randint(1, 2), limit=rng.randint(1, 3))
        seen += flat(steps)
        recipe = random_recipe(rng.sample(paths, rng.randint(1, 3)), rng)
        config, corpus = next_stage(recipe | {"data.weights_by": rng.choice(["rows", "tokens"])}, corpus, steps[-1][2])

    state = run(config, corpus, limit=1)[-1]
    seen += flat([state])
    number = max(range(3), key=lambda number: len(sources[number] - set(seen)))
    recipe = random_recipe([paths[number]], rng) | {"train.max_steps": None, "train.num_train_epochs": 1}
    config, corpus = next_stage(recipe, corpus, state[2])
    steps = run(config, corpus)
    counts = Counter(name for name in seen + flat(steps) if name in sources[number])
    assert counts == dict.fromkeys(sources[number], 2)  # the rest of this pass, and one more
    assert earliness([([seen], 0, None), *steps], sources[number]) <= 1
    stop = rng.randrange(len(steps) - 1)
    assert run(config, corpus, 2, steps[stop][2]) == steps[stop + 1 :]


def test_lanes_wait_for_one_that_has_a_book_even_if_they_are_many(tmp_path):
    book = [{"input_ids": [x for piece in range(300) for x in (100, piece, *[7] * 46)]}]  # its pieces are 50,000 and up
    path = write(tmp_path, "jsonl", documents(range(1500), random.Random(0)) + book)
    steps = run(*corpus_of(path, data__max_seq_len=48, train__global_batch_size=96, train__num_train_epochs=2), ranks=2)
    assert earliness(steps, [*range(1500), *range(50_000, 50_300)]) <= 1
    assert min(len(rows) for rows, _, _ in steps[:-1]) >= 93


@pytest.mark.parametrize("weights_by", ["rows", "tokens"])
def test_one_epoch_of_an_even_mix_has_about_every_row_once(weights_by, tiny, tmp_path):
    rng = random.Random(0)
    paths = [write(tmp_path, "jsonl", documents(range(x, x + 300), rng), f"s{x}") for x in (0, 300)]
    settings = base_settings(tiny, paths, data__weights=[1, 1], data__weights_by=weights_by, train__global_batch_size=8)
    seen = Counter(learn(settings, tmp_path / "run"))
    assert len(seen) >= (594 if weights_by == "rows" else 570)
    assert seen.total() <= 600 + metrics(tmp_path / "run")[-1]["samples"]


def test_the_bundled_anneal_goes_on_with_rows_not_yet_seen(tmp_path):
    lines = real_data("c4_en_1000.jsonl").read_bytes().splitlines(keepends=True)
    paths = [tmp_path / "web.jsonl", tmp_path / "books.jsonl"]
    for path, part in zip(paths, (lines[:500], lines[500:]), strict=True):
        path.write_bytes(b"".join(part))
    shrunk = {"model.config_path": SAMPLE, "data.train_path": paths, "data.max_seq_len": 128}
    shrunk |= {"train.global_batch_size": 4, "train.micro_batch_size": 4}
    stable = shrunk | {"train.max_tokens": 15_000, "train.optimizer.lr_warmup_steps": 5}
    before = learn(stable, tmp_path / "stable", recipe=[str(ROOT / "configs/text/smollm2_stable.yaml")])
    (saved,) = (tmp_path / "stable/checkpoints").iterdir()
    anneal = shrunk | {"train.max_tokens": 25_000, LOAD: saved}
    after = learn(anneal, tmp_path / "anneal", recipe=[str(ROOT / "configs/text/smollm2_anneal.yaml")])
    assert len(after) > 70 and set(after).isdisjoint(before)


def test_a_larger_batch_goes_on_for_one_epoch_and_another_seed_says_that_it_starts_anew(tiny, tmp_path):
    path = write(tmp_path, "jsonl", documents(range(300), random.Random(0)))
    settings = base_settings(tiny, path, train__checkpoint__save_steps=100)
    before = learn(settings | {"train.max_steps": 8}, tmp_path / "first")
    settings |= {LOAD: tmp_path / "first/checkpoints/global_step_8", RESET: True, "train.global_batch_size": 6}
    after = learn(settings | {"train.time_limit_minutes": 1e-9}, tmp_path / "next") + learn(settings, tmp_path / "next")
    left = 300 - len(before)
    assert len(set(before + after[: left + 25])) == 300 and set(before).isdisjoint(after[: left - 25])
    assert 300 <= len(after) < 330

    outcome = attempt(settings | {"train.seed": 1, "train.checkpoint.output_dir": tmp_path / "seeded"})
    assert "With other train.seed, the data starts anew" in outcome.output
    assert sum(column(metrics(tmp_path / "seeded"), "samples")) == 300


def test_the_rest_of_a_partly_learned_document_is_passed_over_and_counted(tiny, tmp_path):
    books = [{"input_ids": [x for piece in range(10) for x in (number + 1, piece, *[7] * 62)]} for number in range(9)]
    settings = base_settings(tiny, write(tmp_path, "jsonl", books), train__checkpoint__save_steps=9, train__max_steps=2)
    train(settings, tmp_path / "first")
    settings |= {LOAD: tmp_path / "first/checkpoints/global_step_2", RESET: True, "train.max_steps": 3}
    outcome = attempt(settings | {"data.max_seq_len": 128, "train.checkpoint.output_dir": tmp_path / "next"})
    assert "4 long documents whose rest was passed over" in outcome.output


def test_dropped_rows_move_neither_the_schedule_nor_the_counts_of_later_epochs(tiny, tmp_path):
    rows = [{"question": f"Is ferry {number} on?", "answer": "Yes.", "label": number % 2 == 0} for number in range(283)]
    settings = base_settings(tiny, None, train__num_train_epochs=3, train__optimizer__lr_warmup_ratio=0.1)
    settings |= {"train.global_batch_size": 8, "data.max_seq_len": 96}
    clean = train(settings | {"data.train_path": write_jsonl(tmp_path / "good.jsonl", rows[::2])}, tmp_path / "clean")
    settings |= {"data.train_path": write_jsonl(tmp_path / "all.jsonl", rows)}
    outcome = attempt(settings | {"train.checkpoint.output_dir": tmp_path / "marked"})
    marked = metrics(tmp_path / "marked")
    assert abs(len(marked) - len(clean)) <= 1 and marked[0]["lr"] == 0 < marked[1]["lr"] < marked[2]["lr"]
    assert column(marked, "epoch")[: len(clean) - 1] == pytest.approx(column(clean, "epoch")[:-1], abs=0.07)
    assert "141 rows dropped for marking their answer as bad (label, kto_tag), of 283 rows read" in outcome.output


def test_a_last_token_that_nothing_predicts_makes_no_sample(tmp_path):
    samples, _, _ = samples_of(write(tmp_path, "jsonl", [{"input_ids": list(range(65))}] * 3), data__max_seq_len=64)
    assert [sample.target_count for sample in samples] == [63] * 3
