"""What a profiler's Chrome trace says about a device: how long it was idle, and which kernels took the most time."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
CPU_WORK = ("cpu_op",)


@dataclass
class Activity:
    """The traced steps. Times are in microseconds, as in the trace."""

    steps: int
    span: float
    busy: float  # while at least one kernel ran
    times: Counter[str]
    calls: Counter[str]

    @property
    def idle_share(self) -> float:
        return 1 - self.busy / self.span


def read_activity(trace: dict[str, Any], categories: tuple[str, ...]) -> Activity:
    """The span runs from the start of the first step to the end of the last step or kernel."""
    events = trace["traceEvents"]
    annotations = [x for x in events if x.get("cat") == "user_annotation"]
    steps = [x for x in annotations if x["name"].startswith("ProfilerStep")]
    kernels = [x for x in events if x.get("cat") in categories]
    if not steps or not kernels:
        raise ValueError(f"The trace has {len(steps)} steps and {len(kernels)} kernels, so there is nothing to sum up.")
    start = min(x["ts"] for x in steps)
    end = max(x["ts"] + x["dur"] for x in steps + kernels)

    activity = Activity(len(steps), end - start, 0.0, Counter(), Counter())
    covered_until = start
    for kernel in sorted(kernels, key=lambda x: x["ts"]):
        activity.times[kernel["name"]] += kernel["dur"]
        activity.calls[kernel["name"]] += 1
        kernel_end = kernel["ts"] + kernel["dur"]
        if kernel_end > covered_until:  # kernels on different streams overlap, and that time counts once
            activity.busy += kernel_end - max(kernel["ts"], covered_until)
            covered_until = kernel_end
    return activity


def top_kernels(activity: Activity, count: int) -> str:
    """A Markdown table of the kernels that took the most time."""
    lines = ["| Kernel | ms a step | Share of kernel time | Calls a step |", "| --- | --- | --- | --- |"]
    for name, time in activity.times.most_common(count):
        short_name = name.replace("at::native::", "").replace("(anonymous namespace)::", "")[:120]
        share, calls = time / activity.times.total(), activity.calls[name] / activity.steps
        lines.append(f"| `{short_name}` | {time / activity.steps / 1000:.2f} | {share:.1%} | {calls:g} |")
    return "\n".join(lines)
