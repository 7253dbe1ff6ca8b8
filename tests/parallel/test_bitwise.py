"""The parts of train.bitwise, each against a formula. Those that rest on how a kernel rounds also run on a GPU."""

import hashlib
import pickle
import random
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch.distributed.tensor import Shard, distribute_tensor
from torch.optim.adamw import adamw

from isotrain.configs.schema import AcceleratorConfig
from isotrain.data.batch import Sample, collate
from isotrain.parallel import build_mesh, start_world
from isotrain.parallel.options import bitwise
from isotrain.parallel.options.bitwise import fingerprint
from isotrain.tasks import train_text
from isotrain.tasks.tools.plan import Meter
from support import flags, metrics
from support.ranks import run_pooled, spawn, train

ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def wide_values(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * 10.0 ** torch.randint(-12, 12, shape, generator=generator)


@ON_EACH_DEVICE
@pytest.mark.parametrize("seed", range(3))
def test_terms_add_up_to_the_true_sum_rounded_once(seed, device):
    values = torch.cat([wide_values(500, seed=seed), torch.tensor([3e38, 1e-45, -3e38, 0.0])]).double()
    values[:50] /= 3  # which takes all the bits of fp64
    expected = float(sum(map(Fraction, values.tolist())))
    for order in (values, values.sort().values):
        assert bitwise.from_terms(bitwise.to_terms(order.to(device)).sum(0).cpu().numpy()) == expected


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_sum_with_a_value_that_is_not_finite_is_nan(bad):
    assert np.isnan(bitwise.from_terms(bitwise.to_terms(torch.tensor([1.0, bad])).sum(0).numpy()))


def left_fold(total, pieces):
    total = total.numpy().copy()
    for piece in pieces.float().numpy():
        total += piece
    return torch.from_numpy(total)


@ON_EACH_DEVICE
@pytest.mark.parametrize(("ranks", "size"), [(3, 77), (9, 1), (13, 77), (1024, 4099)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pieces_are_added_from_the_left(ranks, size, dtype, device, monkeypatch):
    pieces, total = wide_values(ranks, size).to(dtype), wide_values(size, seed=1)
    expected = left_fold(total, pieces)
    if device == "cpu":  # numpy's goes down each column in fp32, as CUDA's does
        assert not bitwise.cumsum_adds_in_order(64, torch.device("cpu"))
        monkeypatch.setattr(torch.Tensor, "cumsum_", lambda x, dim: torch.from_numpy(x.numpy().cumsum(dim)))
    assert bitwise.cumsum_adds_in_order(64, torch.device(device))
    for uses_cumsum in (False, True):
        result = total.to(device, copy=True)
        bitwise.add_in_order(result, pieces.to(device, copy=True), uses_cumsum)
        assert torch.equal(result.cpu(), expected)


def test_the_kernels_that_a_rank_launches_stop_growing_with_the_ranks():
    def count(ranks):
        total, pieces = torch.zeros(8), torch.ones(ranks, 8, dtype=torch.bfloat16)
        with torch.profiler.profile() as profile:
            bitwise.add_in_order(total, pieces, uses_cumsum=True)
        return len(profile.events())

    assert count(1024) == count(16)


@ON_EACH_DEVICE
def test_the_norm_is_right_and_the_same_for_any_cut(device, monkeypatch):
    tensors = [torch.randn(shape, device=device) for shape in [(301, 1023), (77,), (5, 9, 13), (40, 1023), (1, 1)]]
    whole = bitwise.from_terms(bitwise.squared_norm_terms(tensors).cpu().numpy())
    assert whole == pytest.approx(sum(x.double().square().sum().item() for x in tensors), rel=1e-7)
    monkeypatch.setitem(bitwise._NORM_ELEMENTS, device, 5000)
    for ranks in (1, 2, 7):
        shards = zip(*(x.tensor_split(ranks) for x in tensors), strict=True)
        assert bitwise.from_terms(sum(map(bitwise.squared_norm_terms, shards)).cpu().numpy()) == whole


def updated(step, cuts, device, gradients, beta1=0.9):
    """The weights and moments after some steps on a vector that is cut into shards."""
    weights = [x.clone() for x in wide_values(gradients.shape[1]).tanh().to(device).tensor_split(cuts)]
    averages, squares = ([torch.zeros_like(x) for x in weights] for _ in range(2))
    counts = [x.new_zeros(()) for x in weights]
    settings = {"lr": 1e-2, "beta1": beta1, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.01, "fused": True}
    settings |= {"amsgrad": False, "maximize": False, "grad_scale": torch.full((), 3.0, device=device)}
    for gradient in gradients.to(device, copy=True):
        parts = list(gradient.tensor_split(cuts))  # views at any offset, as under FSDP
        step(weights, parts, averages, squares, [], counts, **settings)
    return torch.stack([torch.cat(shards) for shards in (weights, averages, squares)]).view(torch.int32)


@ON_EACH_DEVICE
def test_the_update_is_torchs_own_on_a_whole_tensor_for_any_cut(device):
    gradients = wide_values(4, 4096)
    expected = updated(adamw, [], device, gradients)
    for cuts in ([], [0, 5, 37, 2049], list(range(7, 4096, 7))):
        assert torch.equal(updated(bitwise.aligned_adamw, cuts, device, gradients), expected)


@pytest.mark.parametrize("beta1", [0.0, 0.9])
def test_the_sign_of_a_zero_gradient_leaves_no_trace(beta1):
    first = wide_values(64)
    runs = [torch.stack([torch.full((64,), zero), first, torch.full((64,), zero)]) for zero in (0.0, -0.0)]
    assert torch.equal(*(updated(bitwise.aligned_adamw, [], "cpu", gradients, beta1) for gradients in runs))


@ON_EACH_DEVICE
def test_the_rest_of_muons_arithmetic_rounds_alike_anywhere_in_a_shard(device):
    """Muon relies on this of torch, where fused AdamW needs its shards aligned."""
    first, second = torch.randn(2, 7000, device=device)
    for operation in (lambda a, b: a.lerp(b, 0.05), lambda a, b: a.lerp(b, 0.95), lambda a, b: a.sub(b, alpha=0.013)):
        assert torch.equal(operation(first, second), torch.cat(list(map(operation, first.split(7), second.split(7)))))


def divide_a_step():
    with start_world() as world:
        rng = random.Random(0)
        everything = [bitwise.Item((key,), rng.randbytes(20_000), rng.randrange(99)) for key in range(23)]
        owners = [rng.choice([0, 0, 2]) for _ in everything]  # one rank has nothing to send
        own = [item for item, owner in zip(everything, owners, strict=True) if owner == world.rank][::-1]
        partitioner = bitwise.Partitioner(world)
        partitioner.gatherer = heard = Listener(partitioner.gatherer)

        with Meter([]) as meter:
            parts = partitioner.in_runs(own, 5)
        numbers = range(world.rank, 5, 3)
        assert parts == {j: [item.content for item in everything[5 * j : 5 * j + 5]] for j in numbers}
        assert len(pickle.dumps(heard.values)) < 30 * len(everything)
        assert meter.peak < 20_500 * (len(own) + sum(map(len, parts.values())))
        assert partitioner.in_runs([], 5) == {}


class Listener:
    def __init__(self, gatherer):
        self.gatherer = gatherer

    def gather(self, value):
        self.values = self.gatherer.gather(value)
        return self.values


def test_a_rank_hears_of_every_row_but_receives_only_its_own():
    outcome = run_pooled(3, (__file__, "divide_a_step"))
    assert outcome.status == 0, outcome.output


class OwnSource:
    """Makes micro-batches of each rank's own rows."""

    eval_sets = ()

    def __init__(self, loader):
        self.loader = loader

    def steps(self, state):
        for step in self.loader.steps(state):
            step.updates = [[collate([[Sample(x.ids, x.ids) for x in row]]) for row in step.local.rows]]
            yield step


def train_on_own_source(argv):
    start = train_text.start
    train_text.start = lambda job, objective: start(job, objective, OwnSource(job.data_loader()))
    train_text.main(argv)


def test_micro_batches_that_a_script_cuts_by_rank_are_refused(settings, tmp_path):
    argv = flags(settings | {"train.bitwise": True, "train.checkpoint.output_dir": tmp_path})
    spawn(2, train_on_own_source, argv).assert_refused("train.bitwise", "source of steps")


def documented_fingerprint(arrays):
    """The formula of docs/reproducing.md, in Python's integers."""

    def mix(x):
        for multiplier in (6364136223846793005, 3935559000370003845):
            x = x * multiplier % 2**64
            x ^= x >> 32
        return x

    total = 0
    for name, array in arrays.items():
        salt = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        rows = array.view(np.int32).reshape(-1, array.shape[-1] if array.ndim > 1 else 1).tolist()
        for number, row in enumerate(rows):
            row_sum = sum(bits * (mix(column) | 1) for column, bits in enumerate(row, 1))
            total += mix(row_sum + mix(number + salt))
    return f"{total % 2**64:016x}"


def test_the_logged_fingerprint_is_that_of_the_exported_weights(settings, tmp_path):
    train(settings | {"train.bitwise": True, "train.checkpoint.save_steps": 3}, tmp_path, 3)
    logged = [line.get("weights_fingerprint") for line in metrics(tmp_path)]
    assert logged[:2] == [None, None] and logged[2] not in (None, logged[3])
    assert logged[3] == documented_fingerprint(load_file(tmp_path / "model" / "model.safetensors"))


def fingerprint_small_changes():
    with start_world() as world:
        mesh = build_mesh(AcceleratorConfig(), world)

        def of(tensors):
            shards = {
                name: distribute_tensor(x.contiguous(), mesh.parameters, [Shard(0)]) for name, x in tensors.items()
            }
            return fingerprint(shards, mesh)

        stack, vector = torch.arange(60.0).view(4, 3, 5), torch.tensor([1.0, -2.0])
        assert of({"a": stack, "b": vector}) == documented_fingerprint({"a": stack.numpy(), "b": vector.numpy()})
        one_bit, signed_zero = stack.clone(), stack.clone()
        one_bit.view(torch.int32)[3, 2, 4] ^= 1
        signed_zero[0, 0, 0] = -0.0
        changed = [stack, one_bit, signed_zero, -stack, stack.flip(0), stack.flip(1), stack.flip(2)]
        assert len({of({"b": stack}), *(of({"a": x}) for x in changed)}) == 8


def test_the_fingerprint_notices_a_bit_a_sign_a_place_and_a_name():
    outcome = run_pooled(3, (__file__, "fingerprint_small_changes"))
    assert outcome.status == 0, outcome.output
