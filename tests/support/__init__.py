"""What the tests share: real ranks, tiny models, data, and a plain transformers loop to compare with."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SAMPLE = ROOT / "configs" / "sample"


def e2e(*values, id=None):
    """Returns a case for `parametrize` that runs under `make test-e2e`, and not in the quick suite."""
    return pytest.param(*values, marks=pytest.mark.e2e, id=id)


def quick_only(quick, among):
    """Returns the cases `among` for `parametrize`, with all but those in `quick` left to `make test-e2e`."""
    assert set(quick) <= set(among)
    return [case if case in quick else e2e(case) for case in among]


def real_data(name):
    """Public data that can't be bundled is looked for beside the checkout."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not in ../shared/data")
    return path


def hub_model(name):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{name} can't be downloaded: {type(error).__name__}")


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def column(lines, name):
    return [line[name] for line in lines]


def timeless(lines):
    """Metrics without those that measure the machine."""
    return [{k: v for k, v in line.items() if not any(x in k for x in ("second", "memory", "mfu"))} for line in lines]


def assert_same_curve(ours, theirs, rtol=1e-4, names=("loss", "grad_norm"), atol=0):
    assert len(ours) == len(theirs) > 0
    for name in names:
        assert column(ours, name) == pytest.approx(column(theirs, name), rel=rtol, abs=atol), name


def flags(settings):
    def text(value):
        return f"[{','.join(map(str, value))}]" if isinstance(value, list) else "null" if value is None else str(value)

    return [f"--{key}={text(value)}" for key, value in settings.items()]


FSDP = "train.accelerator.fsdp_config."
MODES = {
    "ddp": (2, {FSDP + "fsdp_mode": "ddp"}),
    "zero2": (2, {FSDP + "reshard_after_forward": False}),
    "zero3": (2, {}),
    "hsdp": (4, {"train.accelerator.dp_replicate_size": 2}),
}
