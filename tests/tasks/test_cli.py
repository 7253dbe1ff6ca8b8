import contextlib
import io
import json
import tracemalloc
from importlib.machinery import PathFinder
from xml.etree import ElementTree

import pytest
from transformers import AutoTokenizer

from isotrain.tasks.cli import main
from isotrain.tasks.tools.curves import compare, compare_exactly
from support import ROOT, SAMPLE, write_jsonl

DEMO = ["inspect", "configs/text/demo.yaml"]


def test_the_tools_folder_leaves_its_name_to_a_users_module(tmp_path):
    """A task script's folder comes first on the module path."""
    (tmp_path / "tools.py").touch()
    assert PathFinder.find_spec("tools", [str(ROOT / "tasks"), str(tmp_path)]).origin == str(tmp_path / "tools.py")


def test_inspect_spells_out_what_the_terminal_cannot_show():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as terminal:
        assert main([*DEMO, "--limit", "1"]) == 0
    assert b"\\u27e6From the atlas" in terminal.buffer.getvalue()


def test_inspect_json_is_the_file_in_order(capsys):
    assert main([*DEMO, "--json", "--limit", "20"]) == 0
    samples = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    rows = [json.loads(line)["messages"] for line in (SAMPLE / "train.jsonl").read_text().splitlines()[:20]]
    tokenizer = AutoTokenizer.from_pretrained(SAMPLE)
    for sample, (question, answer) in zip(samples, rows, strict=True):
        assert question["content"] in tokenizer.decode(sample["input_ids"])
        learned = [x for x, label in zip(sample["input_ids"], sample["labels"], strict=True) if label == x]
        assert tokenizer.decode(learned) == answer["content"] + "<|im_end|>"


def test_inspect_shows_targets_shares_and_repeats_and_no_control_characters(tmp_path, capsys):
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", [{"prompt": "\x1b[2J", "completion": "yes"}] * n) for n in (900, 100)]
    assert main([*DEMO, f"data.train_path=[{paths[0]},{paths[1]}]", "--data.weights", "[1,1]"]) == 0
    text = capsys.readouterr().out
    assert "\\x1b[2J\u27e6yes<|endoftext|>\u27e7" in text and "\x1b" not in text
    repeats = [float(line.split("repeated ")[1].split()[0]) for line in text.splitlines() if "repeated" in line]
    assert repeats == pytest.approx([500 / 900, 500 / 100], rel=0.03)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (lambda lines: lines[1].update(loss=2.0001), 0, "agree over 3 steps"),
        (lambda lines: lines[1].update(grad_norm=1.001), 1, "Step 2 differs: grad_norm"),
        (lambda lines: lines[1].update(loss=None), 1, "Step 2 has no finite loss"),
        (lambda lines: lines[1].update(loss=float("nan")), 1, "Step 2"),
        (lambda lines: lines.pop(), 1, "Step 3 is missing"),
        (lambda lines: lines.insert(0, {"step": 0, "eval_loss": 3.0}), 0, "agree over 3 steps"),
        (lambda lines: lines.insert(1, lines[1] | {"loss": 9.0}), 0, "agree over 3 steps"),
        (lambda lines: lines.append(lines[0]), 2, "step 1 follows step 3"),
    ],
)
def test_compare(change, status, words, tmp_path, capsys):
    lines = [{"step": step, "loss": 2.0, "grad_norm": 1.0} for step in (1, 2, 3)]
    write_jsonl(tmp_path / "a" / "metrics.jsonl", lines)
    change(lines)
    write_jsonl(tmp_path / "b" / "metrics.jsonl", lines)
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b")]) == status
    assert words in "".join(capsys.readouterr())
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "nowhere")]) == 2


def test_compare_holds_neither_run_in_memory(tmp_path):
    run = write_jsonl(
        tmp_path / "metrics.jsonl", ({"step": step, "loss": 2.0, "grad_norm": 1.0} for step in range(3000))
    )
    tracemalloc.start()
    try:
        assert compare(run, run, 0)[0] and compare_exactly(run, run)[0]
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("extra", "other", "status"), [({"reward": 1}, -2e-7, 0), ({"reward": 1}, 1e-4, 1), ({}, 2e-7, 1)]
)
def test_compare_knows_that_an_rl_loss_cancels(extra, other, status, tmp_path):
    for name, loss in (("a", 1e-7), ("b", other)):
        write_jsonl(tmp_path / name / "metrics.jsonl", [{"step": 1, "loss": loss, "grad_norm": 0} | extra])
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b")]) == status


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (lambda lines: lines[2].update(step_seconds=9.0, mfu=0.1), 0, "same fingerprint, last at step 3"),
        (lambda lines: lines.pop(0), 0, "bit for bit from step 1 to step 3"),
        (lambda lines: lines.__delitem__(slice(2)), 0, "bit for bit from step 2 to step 3"),
        (lambda lines: lines.pop(), 1, "Step 3 is missing"),
        (lambda lines: lines.clear(), 1, "Step 0 is missing"),
        (lambda lines: lines[3].pop("weights_fingerprint"), 0, "weights were not compared"),
        (lambda lines: lines[0].update(eval_loss=3.5), 1, "Step 0 differs: eval_loss is 3.0 against 3.5"),
        (lambda lines: lines[2].update(lr=0.1 + 2**-56), 1, "Step 2 differs: lr is 0.1 against 0.10000000000000002"),
        (lambda lines: lines[1].update(loss=None), 1, "Step 1 differs: loss is 2.0 against null"),
        (lambda lines: lines[3].update(weights_fingerprint="ac"), 1, 'weights_fingerprint is "ab" against "ac"'),
        (lambda lines: lines.pop(2), 1, "Step 2 is missing"),
        (lambda lines: lines.__setitem__(2, {"step": 2}), 1, "Step 2 has no metric that both runs log"),
    ],
)
def test_compare_exactly(change, status, words, tmp_path, capsys):
    lines = [{"step": 0, "eval_loss": 3.0}]
    for step in (1, 2, 3):
        lines.append({"step": step, "loss": 2.0, "grad_norm": None, "lr": 0.1, "step_seconds": 1.0, "mfu": 0.5})
    lines[3]["weights_fingerprint"] = "ab"
    write_jsonl(tmp_path / "a" / "metrics.jsonl", lines)
    change(lines)
    write_jsonl(tmp_path / "b" / "metrics.jsonl", lines)
    assert main(["compare", "--exact", str(tmp_path / "a"), str(tmp_path / "b")]) == status
    assert words in capsys.readouterr().out


def test_plot_overlays_runs_under_their_own_names(tmp_path, capsys):
    line = {"loss": 2.0, "grad_norm": 1.0, "lr": 1e-3, "tokens_per_second": 9.0}
    runs = {"_cost $x_$": [line, line | {"loss": None, "eval_loss": 1.0}], "b": [line | {"reward": 0.5}]}
    for name, lines in runs.items():
        write_jsonl(tmp_path / name / "metrics.jsonl", [{"step": step} | x for step, x in enumerate(lines, 1)])
    assert main(["plot", *(str(tmp_path / name) for name in runs), "-o", str(tmp_path / "a.svg")]) == 0
    texts = {element.text for element in ElementTree.parse(tmp_path / "a.svg").iter()}
    assert {*runs, "Loss", "Evaluation loss", "Gradient norm", "Learning rate", "Tokens a second", "Reward"} <= texts
    assert "Accuracy" not in texts
    assert main(["plot", str(tmp_path / "b"), "-o", str(tmp_path / "b" / "metrics.jsonl")]) == 2
    assert ".png" in capsys.readouterr().err


def test_plot_takes_any_metric_a_token_axis_smoothing_and_each_set(tmp_path, capsys, monkeypatch):
    from matplotlib.figure import Figure

    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: drawn.append(figure.axes))
    sets = {"eval_loss": 3.0, "eval_loss/web": 2.0, "eval_loss/_code": 4.0}
    lines = [{"step": 0, "total_tokens": 0} | sets]
    lines += [{"step": step, "tokens": 10, "mine": value} for step, value in enumerate([0, 3, None, 7], 1)]
    write_jsonl(tmp_path / "metrics.jsonl", lines)
    words = ["plot", str(tmp_path), "--metrics", "mine,eval_loss"]
    assert main([*words, "--x", "tokens", "--smooth", "0.5"]) == 0
    mine, evaluation = drawn[0]
    raw, smoothed = mine.lines
    assert list(raw.get_xdata()) == [10, 20, 30, 40] and mine.get_xlabel() == "Tokens"
    assert list(smoothed.get_ydata()) == pytest.approx([0, 2, float("nan"), 8.5 / 1.75], nan_ok=True)
    assert [list(line.get_ydata()) for line in evaluation.lines] == [[3.0], [2.0], [4.0]]
    assert [text.get_text() for text in evaluation.get_legend().texts] == ["web", "_code"]

    for more, cause in [
        (["--metrics", "mien"], "Did you mean mine"),
        (["--smooth", "1"], "below 1"),
        (["--x", "epoch"], "no epoch"),
    ]:
        assert main([*words, *more]) == 2 and cause in capsys.readouterr().err


def test_inspect_shows_rl_prompts_with_their_tools(capsys):
    recipe = ["model.config_path=configs/sample", "data.train_path=configs/sample/prompts.jsonl"]
    assert main(["inspect", *recipe, "rl.rewards=exact_match", "rl.tools=calculator"]) == 0
    text = capsys.readouterr().out
    assert '"name": "calculator"' in text and "capital of France?<|im_end|>\n<|im_start|>assistant\n" in text
    assert "samples          50" in text
