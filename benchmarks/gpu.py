"""What `make gpu` runs: measurements and then tests on a GPU, in parts that have a deadline, with one report."""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import torch
from gpu_setup import make_site, version_of

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build" / "gpu-site"
LOG = "log.txt"
DEADLINE_SECONDS = 8 * 60
HEADLINE_SECONDS = 9 * 60 + 15  # for these parts together, which leaves the rest of ten minutes to the set-up
HEADLINE = {"speed": 160, "commands": 180, "blocks": 80, "lora": 130}  # the seconds that earlier ones leave to each
REQUIRED = ("transformers", "pytest", "pytest-xdist")
LISTED = ("torch", "triton", "transformers", "peft", "trl", "liger-kernel", "flash-attn", "flash-attn-3")
LISTED += ("fla-core", "causal-conv1d")


@dataclass
class Part:
    """Arguments for Python. What they print, passed through `summarize`, becomes a section of the report."""

    name: str
    arguments: list[str]
    summarize: Callable[[str], str] = str.strip
    environment: dict[str, str] = field(default_factory=dict)


def all_parts(output: Path, rehearse: bool) -> list[Part]:
    # Each test runs in a worker, which is replaced if it crashes. A task's case keeps about two cores busy.
    workers = max(1, min(8, len(os.sched_getaffinity(0)) // 2))
    pytest = ["-m", "pytest", "-v", "--tb=short", "--color=no", f"--numprocesses={workers}", "--dist=worksteal"]
    shared_cores = {"TORCHINDUCTOR_COMPILE_THREADS": "2"}
    kernels = ["-k", "gpu or test_attention or test_bitwise"] if rehearse else ["-m", "gpu"]
    tasks = ["-m", "e2e and not dry", "-k", "one_gpu"] if rehearse else ["-m", "gpu", "-k", "not bitwise"]
    bits = ["-m", "e2e and not dry" if rehearse else "gpu", "-k", "bitwise"]
    tests = [
        Part("kernels", [*pytest, *kernels, "tests/modeling", "tests/parallel"], summarize_tests, shared_cores),
        Part("tasks", [*pytest, *tasks, "tests/test_gpu.py"], summarize_tests, shared_cores),
        Part("bits", [*pytest, *bits, "tests/test_gpu.py"], summarize_tests, shared_cores),
    ]

    def measuring(*names: str) -> list[Part]:
        return [Part(name, ["benchmarks/gpu_speed.py", name, str(output)]) for name in names]

    return measuring(*HEADLINE, "profile") + tests + measuring("bitwise", "small", "hybrid")


def summarize_tests(printed: str) -> str:
    """Each test's outcome, which pytest prints as it comes, and then the reasons and the count, if it got that far."""
    outcomes = re.findall(r"^\[gw\d+\] \[ *\d+%\] (.*\S)", printed, re.MULTILINE)
    started = re.findall(r"^(\S+\.py::.*\S)", printed, re.MULTILINE)
    unfinished = [f"UNFINISHED {test}" for test in started if not any(x.endswith(test) for x in outcomes)]
    ending = re.search(r"^=+ (short test summary info|[^\n]* in [\d.]+s).*", printed, re.MULTILINE | re.DOTALL)
    return fenced([*outcomes, *unfinished, *(ending[0].splitlines() if ending else [])])


def fenced(lines: list[str]) -> str:
    return "\n".join(["```", *lines, "```"])


def run_until(deadline: float, part: Part, stdout: IO[str], stderr: IO[str]) -> int | None:
    """Run a part in a process group of its own. Gives its exit status, or None if it ran out of time."""
    grace = deadline / 40  # an interrupted part gets this long to sum up what it has
    process = subprocess.Popen(
        [sys.executable, "-u", *part.arguments],
        cwd=ROOT,
        env=os.environ | part.environment | {"DEADLINE_SECONDS": str(deadline)},
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        process_group=0,
    )
    try:
        return process.wait(deadline - grace)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        return None
    finally:
        with suppress(ProcessLookupError):  # nothing of this part may hold the GPU during the next
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_part(part: Part, output: Path, deadline: float) -> tuple[bool, str]:
    """Gives whether the part passed, and its section of the report. All that it printed is added to the log."""
    began = time.monotonic()
    with open(output / LOG, "a+", errors="replace") as log, tempfile.TemporaryFile("w+", errors="replace") as stderr:
        print(f"\n########## {part.name}", file=log, flush=True)
        start = log.tell()
        status = run_until(deadline, part, log, stderr)
        log.seek(start)
        stderr.seek(0)
        printed, errors = log.read(), stderr.read()
        log.write(errors)

    verdict = {0: "passed", None: "FAILED, stopped at its deadline"}.get(status, f"FAILED with status {status}")
    ended = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    paragraphs = [
        f"## {part.name}: {verdict}",
        f"It took {time.monotonic() - began:.0f} s, and ended at {ended}. Its whole output is in {LOG}.",
        part.summarize(printed),
    ]
    if status and errors.strip():
        paragraphs += ["Its last errors:", fenced(errors.strip().splitlines()[-12:])]
    return status == 0, "\n\n".join(paragraphs)


def update_report(report: Path, header: str, name: str, section: str) -> None:
    """Put in a part's section. Those of other parts stay, unless they come from another device or other versions."""
    earlier = report.read_text().strip() if report.exists() else ""
    earlier_header, *earlier_sections = re.split(r"\n\n(?=## \w+: )", earlier)
    sections = {}
    if earlier_header == header:
        sections = {text.removeprefix("## ").partition(":")[0]: text for text in earlier_sections}
    sections[name] = section
    report.write_text("\n\n".join([header, *sections.values()]) + "\n")


def run_parts(parts: list[Part], output: Path, header: str, deadline: float = DEADLINE_SECONDS) -> list[str]:
    """Run every part, whatever becomes of the others, and give the names of those that failed."""
    output.mkdir(parents=True, exist_ok=True)
    print(header, end="\n\n", flush=True)
    failed = []
    headline_left = HEADLINE_SECONDS
    for number, part in enumerate(parts, 1):
        began, allowed = time.monotonic(), deadline
        if part.name in HEADLINE:
            allowed = headline_left - sum(HEADLINE.get(later.name, 0) for later in parts[number:])
        passed, section = run_part(part, output, allowed)
        if part.name in HEADLINE:
            headline_left -= time.monotonic() - began
        update_report(output / "report.md", header, part.name, section)
        print(section, end="\n\n", flush=True)
        if not passed:
            failed.append(part.name)
    return failed


def describe_machine(rehearse: bool) -> str:
    if rehearse:
        title = "# A rehearsal of `make gpu` on the CPU"
        device = "**No GPU was used. The shapes are tiny, and no figure below says anything about a GPU.**"
    else:
        title = "# isotrain on a GPU"
        device = f"{torch.cuda.get_device_name()} ({torch.cuda.device_count()} visible), CUDA {torch.version.cuda}."
    versions = ", ".join(f"{name} {version_of(name, SITE) or 'missing'}" for name in LISTED)
    return f"{title}\n\n{device}\n\nPython {platform.python_version()}, {versions}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="the parts to run; all of them if none is named")
    parser.add_argument("--output", type=Path, required=True, help="the folder for the report, the log and the trace")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with tiny shapes")
    options = parser.parse_args()
    output = options.output.resolve()

    parts = {part.name: part for part in all_parts(output, options.rehearse)}
    for name in options.parts:
        if name not in parts:
            sys.exit(f"There is no part {name}. Choose from: {' '.join(parts)}.")
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU here. To rehearse on the CPU, run `make gpu REHEARSE=1`.")

    make_site(ROOT, SITE)
    missing = [name for name in REQUIRED if not version_of(name, SITE)]
    if missing:
        sys.exit(f"This Python lacks {', '.join(missing)}. Run `make gpu-wheels` beforehand, and bring wheels/ along.")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    os.environ["HF_HUB_OFFLINE"] = "1"
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # each then ends the running part too
        signal.signal(number, signal.default_int_handler)

    chosen = [parts[name] for name in options.parts or parts]
    try:
        failed = run_parts(chosen, output, describe_machine(options.rehearse))
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. The parts that ended are in {output / 'report.md'}, and the log is beside it.")
    print(f"The report is {output / 'report.md'}.", flush=True)
    if failed:
        sys.exit(f"These parts failed: {' '.join(failed)}.")


if __name__ == "__main__":
    main()
