"""The parts of `make gpu` that need no GPU: reading a trace, deadlines, the report, and the folder of packages."""

import importlib
import re
import zipfile

import pytest

from support import ROOT, metrics


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def event(category, name, start, end):
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": end - start}


def test_overlapping_kernels_count_once_towards_busy_time(load):
    gpu_trace = load("gpu_trace")
    events = [
        {"ph": "M", "name": "process_name"},
        event("user_annotation", "ProfilerStep#3", 1000, 6000),
        event("user_annotation", "ProfilerStep#4", 6000, 10000),
        event("gpu_user_annotation", "ProfilerStep#3", 1000, 6000),
        event("cpu_op", "aten::mm", 1000, 9000),
        event("kernel", "matmul", 9000, 11000),  # outlasts its step
        event("kernel", "matmul", 2000, 5000),
        event("gpu_memcpy", "copy", 2500, 3000),  # inside the matmul
        event("kernel", "norm", 3500, 6000),  # overlaps its end
    ]
    activity = gpu_trace.read_activity({"traceEvents": events}, gpu_trace.GPU_WORK)
    assert activity.idle_share == pytest.approx(0.4)
    assert gpu_trace.top_kernels(activity, 2).splitlines()[2:] == [
        "| `matmul` | 2.50 | 62.5% | 1 |",
        "| `norm` | 1.25 | 31.2% | 0.5 |",
    ]
    with pytest.raises(ValueError, match="0 kernels"):
        gpu_trace.read_activity({"traceEvents": events[:5]}, gpu_trace.GPU_WORK)


def test_a_failing_or_overlong_part_hides_no_other_and_leaves_no_process(load, tmp_path):
    gpu, lock = load("gpu"), tmp_path / "lock"
    stubborn = f"""
import fcntl, os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
lock = open({str(lock)!r}, "w")
fcntl.flock(lock, fcntl.LOCK_EX)
print("half of the work")
os.fork()
time.sleep(600)
"""
    parts = [
        gpu.Part("broken", ["-c", "raise OSError('no such kernel')"]),
        gpu.Part("slow", ["-c", stubborn]),
        gpu.Part("fine", ["-c", f"import fcntl; fcntl.flock(open({str(lock)!r}), fcntl.LOCK_EX); print('all of it')"]),
    ]
    assert gpu.run_parts(parts, tmp_path, "# Header", deadline=3) == ["broken", "slow"]
    report = (tmp_path / "report.md").read_text()
    for words in ("broken: FAILED", "no such kernel", "slow: FAILED, stopped", "half of the work", "all of it"):
        assert words in report


def test_the_headline_speeds_come_first_and_share_ten_minutes(load, tmp_path):
    gpu = load("gpu")
    names = [part.name for part in gpu.all_parts(tmp_path, rehearse=False)]
    assert names[:6] == ["speed", "commands", "blocks", "lora", "profile", "kernels"]
    parts = [gpu.Part(name, ["-c", "import os; print('allowed', os.environ['DEADLINE_SECONDS'])"]) for name in names]
    assert not gpu.run_parts(parts, tmp_path, "# Header")
    allowed = [float(x) for x in re.findall(r"allowed (.*)", (tmp_path / "report.md").read_text())]
    assert len(allowed) == len(names) and allowed[:4] == sorted(allowed[:4]) and 160 <= allowed[0] < allowed[3] < 570
    assert {path.name for path in tmp_path.iterdir()} == {"report.md", "log.txt"}


def test_tests_that_ended_before_a_deadline_are_reported_and_the_one_that_hung_is_named(load):
    printed = """
tests/test_a.py::test_one[a b]
tests/test_a.py::test_two
[gw1] [ 25%] FAILED tests/test_a.py::test_two
tests/test_a.py::test_three
[gw1] [ 50%] PASSED tests/test_a.py::test_three
"""
    assert load("gpu").summarize_tests(printed).splitlines()[1:-1] == [
        "FAILED tests/test_a.py::test_two",
        "PASSED tests/test_a.py::test_three",
        "UNFINISHED tests/test_a.py::test_one[a b]",
    ]


def test_a_part_run_alone_joins_the_report_of_the_same_machine_only(load, tmp_path):
    gpu = load("gpu")

    def report_after(header, name, text):
        gpu.run_parts([gpu.Part(name, ["-c", f"print({text!r})"])], tmp_path, header)
        return (tmp_path / "report.md").read_text()

    report_after("# Rehearsal\n\nCPU", "first", "stale")
    report_after("# Rehearsal\n\nCPU", "second", "kept")
    report = report_after("# Rehearsal\n\nCPU", "first", "fresh")
    assert "stale" not in report and report.index("fresh") < report.index("kept")
    assert "kept" not in report_after("# GPU", "first", "fresh")


def test_only_missing_packages_are_installed(load, tmp_path):
    gpu_setup, site = load("gpu_setup"), tmp_path / "site"
    (tmp_path / "wheels").mkdir()
    for name in ("pytest", "isotrain_test_wheel"):
        with zipfile.ZipFile(tmp_path / "wheels" / f"{name}-0.1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-0.1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.1\n")
            wheel.writestr(f"{name}-0.1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-0.1.dist-info/RECORD", "")
    gpu_setup.make_site(tmp_path, site)
    assert gpu_setup.version_of("isotrain-test-wheel", site) == "0.1"
    assert gpu_setup.version_of("pytest", site) == pytest.__version__


def test_the_benchmark_gets_a_turn_for_each_step_of_the_real_loop(load, tiny, tokens, tmp_path):
    trainers = load("trainers")
    job = {"task": "text", "model": str(tiny), "data": str(tokens), "batch": 4, "length": 64, "lora": False, "lr": 1e-3}
    running = trainers.Running(trainers.ONE_THREAD, job, tmp_path)
    try:
        for _ in range(3):
            running.take_turn()
    finally:
        running.stop()
    logged = metrics(running.folder)[:3]
    assert [(x["loss"], x["tokens"]) for x in running.results] == [(x["loss"], x["tokens"]) for x in logged]
    assert all(result["flops"] > 0 for result in running.results)
