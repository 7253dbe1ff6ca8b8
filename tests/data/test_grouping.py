import random

import numpy as np

from isotrain.data.batch import Sample
from isotrain.modeling.options.padded import group_by_length


def sample(prompt, children=()):
    ids = np.arange(prompt + sum(children))
    return Sample(ids, ids, children)


def test_like_lengths_go_together():
    groups = group_by_length([sample(length) for length in (10, 100, 11, 95, 12, 90)], budget=200)
    assert [[len(x) for x in group] for group in groups] == [[100, 95], [90], [12, 11, 10]]


def test_no_sample_is_lost_and_no_group_passes_the_budget():
    rng = random.Random(0)
    for _ in range(200):
        children = [tuple(rng.randint(1, 30) for _ in range(rng.choice([0, 2, 4]))) for _ in range(rng.randint(0, 12))]
        samples, budget = [sample(rng.randint(1, 40), x) for x in children], rng.randint(0, 400)
        groups = group_by_length(samples, budget)
        assert sorted(id(x) for group in groups for x in group) == sorted(map(id, samples))
        for group in groups:
            lengths = [len(sequence) for x in group for sequence in x.sequences()]
            assert len(group) == 1 or len(lengths) * max(lengths) <= budget
