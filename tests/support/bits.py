"""Reads all that a run has made, as bytes, without isotrain's own readers."""

import json
from collections import defaultdict

from safetensors.numpy import load_file

from support import metrics, timeless


def checkpoint_bytes(run):
    """The tensors of the newest checkpoint. Shards are runs of rows, so their bytes join up in the ranks' order."""
    newest = max(run.glob("checkpoints/global_step_*"), key=lambda path: int(path.name.rpartition("_")[2]))
    tensors = defaultdict(bytes)
    for path in sorted(newest.glob("rank-*.safetensors")):
        for name, shard in load_file(path).items():
            tensors[name] += shard.tobytes()
    assert any(name.startswith("model.") for name in tensors) and any(name.startswith("optimizer.") for name in tensors)
    return dict(tensors)


def bits_of(run):
    """Weights, optimizer state, exports, logged text and every metric that doesn't measure the machine, by name."""
    found = checkpoint_bytes(run)
    for pattern in ("model/*.safetensors", "adapter/*.safetensors", "completions.jsonl", "samples.jsonl"):
        found |= {str(path.relative_to(run)): path.read_bytes() for path in run.glob(pattern)}
    for line in timeless(metrics(run)):
        found |= {f"{name} at step {line['step']}": json.dumps(value) for name, value in line.items()}
    return found


def differing(ours, theirs):
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
