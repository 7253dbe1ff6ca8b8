"""A plain model as training sees it, in the test's own process and with no process group."""

from types import SimpleNamespace

import torch

from isotrain.modeling.model import Model
from isotrain.parallel.world import World


def wrap(lm):
    mesh = SimpleNamespace(world=World(0, 1, torch.device("cpu")), sequence_group=None, sequence_size=1)
    return Model(lm, mesh, lm.dtype, flash=False).eval()
