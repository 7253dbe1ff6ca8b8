"""Data whose batches are known without isotrain, and a plain transformers loop to train on them."""

import random

import torch
from transformers import get_cosine_schedule_with_warmup

from isotrain.configs.loader import load_config
from isotrain.configs.schema import Config
from isotrain.data.edges.corpus import Corpus
from isotrain.data.edges.tail import full_steps
from isotrain.data.encoder import TextEncoder
from isotrain.data.stream import Stream
from support import flags

LR = 2e-3


def token_rows(count, seed=0, longest=40):
    """Rows whose numbers of targets differ widely, so that a mean of means shows."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [rng.randrange(3, 512) for _ in range(rng.randint(3, longest))]
        prompt = rng.randrange(1, len(ids))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def base_settings(model, data, **more):
    return {
        "model.model_path": model,
        "data.train_path": data,
        "data.max_seq_len": 64,
        "train.global_batch_size": 4,
        "train.precision": "fp32",
        "train.optimizer.lr": LR,
        "train.checkpoint.save_steps": 0,
    } | {key.replace("__", "."): value for key, value in more.items()}


def open_corpus(settings, encoder=TextEncoder, schema=Config):
    config = load_config(schema, flags(settings))
    return config, Corpus(config, encoder)


def streamed_rows(settings, steps):
    """Each step's rows of documents, for runs whose order isotrain decides. tests/data checks that order."""
    config, corpus = open_corpus(settings)
    stream = full_steps(Stream(corpus, config.train, range(config.train.global_batch_size)))
    return [
        [[{"input_ids": x.ids.tolist(), "labels": x.labels.tolist()} for x in row] for row in next(stream).rows]
        for _ in range(steps)
    ]


def loss_sum(model, document):
    ids, labels = torch.tensor([document["input_ids"]]), torch.tensor(document["labels"])
    logits = model(ids, use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum"), int((labels[1:] != -100).sum())


def plain_loop(model, steps, loss=loss_sum, warmup=0, decay=0.0, lr=LR):
    """`steps` holds each step's documents, and `loss` gives one document's sum and weight."""
    trained = [x for x in model.train().parameters() if x.requires_grad]
    groups = [{"params": [x for x in trained if (x.ndim > 1) == y], "weight_decay": decay * y} for y in (True, False)]
    optimizer = torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95))
    schedule = get_cosine_schedule_with_warmup(optimizer, warmup, len(steps))
    lines = []
    for documents in steps:
        sums, weights = zip(*(loss(model, document) for document in documents), strict=True)
        mean = sum(sums) / sum(weights)
        mean.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        lines.append({"loss": mean.item(), "grad_norm": norm.item(), "lr": schedule.get_last_lr()[0]})
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return lines


def packed_plain_loop(model, settings, **options):
    steps = streamed_rows(settings, settings["train.max_steps"])
    return plain_loop(model, [[document for row in rows for document in row] for rows in steps], **options)
