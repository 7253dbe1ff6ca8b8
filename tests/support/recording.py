"""Real runs that note the tokens of every sample that they train on."""

import json
import os
from pathlib import Path

from isotrain.tasks import train_text
from support import flags
from support.ranks import spawn


def record(argv, notes):
    objective = train_text.language_model

    def recording(model, batch):
        if model.lm.training:
            with open(Path(notes, f"{os.environ.get('RANK', 0)}.learned"), "a") as file:
                file.writelines(json.dumps(sample.ids.tolist()) + "\n" for sample in batch.samples)
        return objective(model, batch)

    train_text.language_model = recording
    train_text.main(argv)


def learn(settings, folder, ranks=1, recipe=()):
    """Runs one launch, and returns the ids of its samples. Those of one rank are in their order."""
    notes = Path(f"{folder}.notes")
    notes.mkdir(parents=True, exist_ok=True)
    outcome = spawn(ranks, record, [*recipe, *flags(settings | {"train.checkpoint.output_dir": folder})], notes)
    assert outcome.status == 0, outcome.output
    samples = []
    for path in sorted(notes.iterdir()):
        samples += [tuple(json.loads(line)) for line in path.read_text().splitlines()]
        path.unlink()
    return samples
