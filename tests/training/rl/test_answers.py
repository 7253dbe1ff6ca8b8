"""The rewards for numbers and formulas: what they pay for, and that no answer can stall them or run as code."""

import json
import random
import subprocess
import sys
from fractions import Fraction

import pytest

from isotrain.common.errors import RowError
from isotrain.training.rl import built_in
from isotrain.training.rl.built_in import check_row
from support import column, real_data, write_jsonl
from support.ranks import train
from support.rl import RATE_0, earns


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("3 + 4 = 7, so she has 72.", "48/2 = <<48/2=24>>24\n#### 72", 1),
        ("72, or rather 73", "#### 72", 0),
        ("#### 1,080 dollars in 2 days", "#### 1080", 1),
        ("It costs $1080.00.", "#### 1,080", 1),
        ("so \\boxed{-3} after 5 steps", -3, 1),
        ("10-3", "-3", 0),
        ("1,2,3", 3, 1),
        ("about .5", 0.5, 1),
        ("<think>maybe 5</think>I don't know", "5", 0),
        ("<think>maybe 5", "5", 0),
        ("#### Step 3: add\nThe answer is 18", "18", 1),
        ("\\boxed{\\$70{,}000} or so", "70000", 1),
        ("\\boxed{70,\\!000 \\text{ dollars}} in 2 years", "70000", 1),
        ("\\boxed{\\frac{1}{2}}", "1", 0),
        ("#### 1. Eggs\n#### 2. Money\nThe answer is 18.", "18", 1),
        ("\\boxed{2\\sqrt{3}}", "2", 0),
        ("\\boxed{2^{10}}", "2", 0),
        ("\\boxed{90^\\circ}", "90", 1),
        ("It is 1/2.", "2", 0),
        ("It is \\frac{1}{2}", "2", 0),
        ("6/3 = 2", "2", 1),
        ("\u22125", "-5", 1),
        ("0.00001", 1e-5, 1),
        ("", "0", 0),
        (r"\boxed{2x+1}", 2, 0),
        (r"\boxed{2+3}", 2, 0),
        (r"\boxed{7\text{ or }8}", 7, 0),
        (r"\boxed{2+3=5}", 5, 1),
        (r"\boxed{x_1 = 5}", 5, 1),
        (r"\boxed{\frac{1}{2}}", 0.5, 1),
        (r"\boxed{0.5}", r"\dfrac12", 1),
        (r"\boxed{-\frac{3}{4}}", "-3/4", 1),
        (r"\boxed{2\frac{1}{2}}", 2.5, 1),
        (r"\boxed{0.33}", r"\frac{1}{3}", 0),
        (r"\boxed{10080}", r"10,\!080", 1),
        (r"\boxed{11111100}", r"11,\! 111,\! 100", 1),
        (r"\boxed{5}", "x = 5", 1),
        (r"\boxed{90}", r"90^\circ", 1),
        (r"\boxed{5\text{ cm}^2}", r"Since $2+3=5$, it is $\boxed{5}$.", 1),
        (r"\boxed{\text{18 dollars}}", r"\$18", 1),
        (r"\boxed{25\%}", 25, 1),
        (r"\boxed{60 \text{ km/h}}", 60, 1),
        (r"\boxed{\textbf{(B) } 5}", 5, 1),
        (r"\boxed{x \approx 3.14}", 3.14, 1),
        (r"\boxed{1e3}", 1000, 1),
        (r"Put it in \boxed{}: 12", 12, 1),
        (r"#### \boxed{12}", 12, 1),
        ("#### 18 (9 * 2 = 18)", 18, 1),
        ("#### 2 + 3 = 5", 5, 1),
        ("It is **18**.", 18, 1),
        ("Total:\n- 18", 18, 1),
        ("It weighs 5kg.", 5, 1),
        ("So \\(x = 18\\).", 18, 1),
        ("It is 1/2.", 0.5, 1),
    ],
)
def test_numeric_answer(completion, answer, score):
    assert earns("numeric_answer", completion, answer=answer) == score


NO_NUMBERS = [
    *["7x+8", "7+8", "7 - 8", "7 * 8", "7^8", "7^{8}", r"7 \times 8", r"7\sqrt{8}", r"\frac{\sqrt{7}}{8}", "7 or 8"],
    *["7x", "x + 8", r"7\pi", r"\sqrt{8}", "x_8", "x > 8", r"x \le 8", "x != 8", "x=7 or x=8", "7 to 8", r"\pm 8"],
    *[r"\frac{7}{0}", r"\frac{x}{8}", "not 8"],
]
NO_BOXED_NUMBERS = ["7, 8", "7 8", "(7, 8)", "x=7, y=8", "7!", "7 x", r"7 \text{ and } 8", "|7|", "[7]", "7:8", "x"]


@pytest.mark.parametrize("form", ["It is 7. So \\boxed{%s}", "#### %s", "It is %s."])
def test_a_formula_or_a_choice_earns_none_of_its_numbers(form):
    for text in NO_NUMBERS + (NO_BOXED_NUMBERS if "boxed" in form else []):
        assert not any(earns("numeric_answer", form % text, answer=answer) for answer in (7, 8, -8)), text


@pytest.mark.parametrize(
    "answer", [r"2\sqrt{3}", r"(3, \frac{\pi}{2})", "1, 2", "x^2", "Paris", "x+y=0", "3 + 4i", "", [1, 2]]
)
def test_an_answer_that_is_no_number_is_refused_with_the_reward_that_takes_it(answer):
    with pytest.raises(RowError, match="math_answer"):
        check_row(["numeric_answer"], {"answer": answer})


def test_every_spelling_of_a_number_equals_it_and_no_other():
    rng = random.Random(0)
    for _ in range(300):
        value = Fraction(rng.randint(-(10**7), 10**7), rng.choice([1, 2, 4, 5, 8]))
        sign, top, bottom = "-" * (value < 0), abs(value.numerator), value.denominator
        spellings = [f"{float(value):,.3f}", f"{sign}{top}/{bottom}", f"{sign}\\frac{{{top}}}{{{bottom}}}"]
        completion = rng.choice(["\\boxed{%s}", "#### %s", "So it is %s.", "\\boxed{y = %s \\text{ m}}"])
        completion %= rng.choice(spellings)
        answers = [rng.choice(spellings), float(value + 1), float(-value)]
        assert [earns("numeric_answer", completion, answer=answer) for answer in answers] == [1, 0, 0], completion


@pytest.fixture(scope="module")
def judge():
    reward = built_in.MathAnswer()
    return lambda completion, answer: reward(completion, {"answer": answer})


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        (r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}", 1),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
        (r"\boxed{(x+1)^2}", "x^2+1", 0),
        (r"\boxed{\left(3, \frac{\pi}{2}\right)}", r"So it is $\boxed{(3,\pi/2)}$.", 1),
        (r"\boxed{(\pi/2, 3)}", r"(3,\pi/2)", 0),
        (r"\boxed{[1, 2)}", "[1,2]", 0),
        (r"\boxed{\{2, 1\}}", r"$\{1,2\}$", 1),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        (r"\boxed{2x+1}", 2, 0),
        (r"\boxed{2+3}", 2, 0),
        (r"\boxed{7\text{ or }8}", 7, 0),
        (r"\boxed{7\text{ or }8}", 8, 0),
        (r"\boxed{x=7 \text{ or } x=8}", 8, 0),
        (r"\boxed{7, 8}", 8, 0),
        (r"\boxed{0}", "5x - 7y + 4 = 0", 0),
        (r"\boxed{7} or \boxed{8}", 7, 0),
        (r"\boxed{2+3=5}", 5, 1),
        (r"\boxed{x_1 = 5}", 5, 1),
        (r"\boxed{\frac{1}{2}}", 0.5, 1),
        ("She has 72 clips.", "48/2 = 24\n#### 72", 1),
        (r"<think>\boxed{\sqrt{2}}", r"\sqrt{2}", 0),
        ("\\boxed{\ud800\n}}}", "x", 0),
    ],
    ids=ascii,
)
def test_math_answer(completion, answer, score, judge):
    assert judge(completion, answer) == score


def test_an_answer_that_never_ends_scores_0_and_the_next_is_scored(judge, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(built_in, "MATH_SECONDS", 0.2)
        assert judge(r"\boxed{9^{9^{9^9}}}", 5) == 0 and "gave up" in caplog.text
    assert judge(r"\boxed{3x - x}", "2x") == 1


def test_no_answer_reaches_pythons_compiler():
    payloads = ["marker", "__import__('os').marker()", r"\text{marker()}", r"\operatorname{marker}(1)", "1+marker*2"]
    payloads += [r"\variable{marker}", r"f(\text{marker})", r"\{\text{marker}, 1\}", r"x = \mathrm{marker} \land 1"]
    payloads += ["1234+4321", r"\begin{pmatrix}\text{marker}\end{pmatrix}", "1} 1234*4321 {1"]
    spy = (
        "import runpy, sys\n"
        "def watch(event, arguments):\n"
        "    if event == 'compile' and not str(arguments[1]).endswith('.py'):\n"
        "        print(arguments[0], file=sys.stderr)\n"
        "sys.addaudithook(watch)\n"
        "compile('control', '<string>', 'eval')\n"
        "runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    lines = "".join(json.dumps([*pair, 60]) + "\n" for text in payloads for pair in (["x", text], [text, "1"]))
    command = [sys.executable, "-c", spy, built_in._WORKER]
    done = subprocess.run(command, input=lines, capture_output=True, text=True, timeout=120, check=True)
    assert len(done.stdout.split()) == 1 + 2 * len(payloads) and "control" in done.stderr
    assert "marker" not in done.stderr and not any(
        "1234" in line and "4321" in line for line in done.stderr.split("\n")
    )


@pytest.mark.e2e
def test_math_answer_trains(rl, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "Root?", "solution": r"It is $\boxed{\sqrt{2}}$."}] * 3)
    changes = {"data.train_path": rows, "rl.rewards": "math_answer", "train.max_steps": 1}
    assert column(train(rl | changes | RATE_0, tmp_path / "run", task="rl"), "reward_math_answer") == [0]


def test_every_gsm8k_solution_earns_its_own_reward_with_or_without_its_mark():
    lines = real_data("gsm8k_train_first2000.jsonl").read_bytes().splitlines()
    answers = [json.loads(line)["answer"] for line in lines]

    def earned(completions):
        return sum(earns("numeric_answer", x, answer=answer) for x, answer in zip(completions, answers, strict=False))

    assert earned(answers) == earned(x.replace("####", "The answer is") for x in answers) == len(answers)
    assert earned(answers[1:]) < 50
