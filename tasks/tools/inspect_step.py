"""`isotrain inspect RUN --step N` finds a step's samples again, by running the stream from the nearest checkpoint."""

import json
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from isotrain.checkpoint.edges.resume import Start
from isotrain.checkpoint.edges.state import open_checkpoint
from isotrain.checkpoint.store import list_checkpoints
from isotrain.common.errors import UserError, printable
from isotrain.common.metrics_file import CHECKSUM, Line, iter_metrics, read_record
from isotrain.configs.loader import load_any_config
from isotrain.configs.schema import Config
from isotrain.data.edges.corpus import Corpus
from isotrain.data.edges.tail import checksum_of, full_steps
from isotrain.data.files.container import Container
from isotrain.data.stream import LocalStep, Pending, Stream
from isotrain.parallel.world import World
from isotrain.tasks.tools.inspect_data import ids_and_labels, open_corpus, print_samples


def inspect_step(argv: list[str], step: int, as_json: bool, limit: int | None) -> None:
    """`argv` is the run's folder, and any overrides that say where its files are now."""
    folder = Path(argv[0] if argv else "")
    record = read_record(folder)
    if not record:
        raise UserError(f"--step needs a run's folder, and {folder} holds no run.json.")
    logged: Line = {}
    last = step - 1
    for line in iter_metrics(folder):
        if (last := line["step"]) == step:
            logged = line
    if not logged and (step != last + 1 or record.get("finished")):  # it may have failed in the next
        raise UserError(f"{folder} has no step {step}. Its last is {last}.")

    config = load_any_config([str(folder / "config.yaml"), *argv[1:]])
    corpus, local = _replay(config, folder, record, step)
    taken = local.taken
    if not taken or (logged and logged.get(CHECKSUM) != checksum_of(local.rows)):
        raise UserError(f"Step {step} can't be found again: it was read by other code, or under an earlier recipe.")

    places = list(zip((str(item.record.container.file) for item in taken), _row_numbers(taken), strict=True))
    if as_json:
        for (file, row), item in list(zip(places, taken, strict=True))[:limit]:
            for sequence in item.sample.sequences():
                print(json.dumps({"file": file, "row": row} | ids_and_labels(sequence)))
        return
    losses = "".join(f", {name} {value}" for name, value in logged.items() if name.partition("/")[0] == "loss")
    print(printable(f"Step {step}: {len(taken):,} samples{losses}. Those least like the rest come first."))
    order = np.argsort(_commonness(taken), kind="stable")[:limit]
    print_samples(corpus, [("{}, row {}".format(*places[index]), taken[index].sample) for index in order])


def _replay(config: Config, folder: Path, record: dict[str, Any], step: int) -> tuple[Corpus, LocalStep]:
    """Goes on from a checkpoint as a resume would, but runs every lane, and reads no tensor."""
    options, world = config.train.checkpoint, World(0, 1, torch.device("cpu"))
    earlier = [path for at, path in list_checkpoints(folder / "checkpoints").items() if at < step]
    if earlier and earlier[-1].resolve() != Path(options.load_path).expanduser().resolve():
        options.load_path, options.reset_data = str(earlier[-1]), False
    options.overwrite, options.reset_schedule = True, False  # so that `Start` looks for no newer checkpoint
    start = Start(config, folder, record, world, read=open_checkpoint)
    corpus = open_corpus(start.config, start.recall)
    if options.reset_data:  # the checkpoint's own data was another
        start.recipe, start.fingerprints = record["recipe"], record["fingerprints"]
    if changes := [change.text for change in start.differences(corpus.fingerprints()) if change.change == "stream"]:
        raise UserError(f"Step {step} can't be found again, since this has changed: {'; '.join(changes)}.")

    number = start.state.step
    with closing(Stream(corpus, config.train, range(config.train.global_batch_size), start.state.lanes)) as stream:
        for local in tqdm(full_steps(stream), f"From step {number}", step - number, leave=False, delay=5):
            number += bool(local.taken)
            if number >= step or not local.has_more:
                break
    return corpus, local if number == step else LocalStep()


def _row_numbers(taken: list[Pending]) -> list[int]:
    """Asks each file once, since it may have to count its lines."""
    positions: defaultdict[Container, set[int]] = defaultdict(set)
    for item in taken:
        positions[item.record.container].add(item.record.where)
    rows = {container: container.row_numbers(sorted(wheres)) for container, wheres in positions.items()}
    return [rows[item.record.container][item.record.where] for item in taken]


def _commonness(taken: list[Pending]) -> list[float]:
    """Says how much more often each sample's tokens occur in the others than in itself. Junk tends to score low."""
    counts = np.bincount(np.concatenate([item.sample.ids for item in taken]))
    scores = []
    for item in taken:
        tokens, own = np.unique(item.sample.ids, return_counts=True)
        scores.append(float(np.average(np.log((counts[tokens] - own + 1) / own), weights=own)))
    return scores
