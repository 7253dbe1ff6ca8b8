"""Faults to plant in a rank, so as to show that the pretend GPU catches them."""

from isotrain.modeling import attention, model
from isotrain.modeling.head import Head
from isotrain.modeling.options import quantize


def leave_the_batch_on_the_host():
    model.upload = lambda tensor, device: tensor


def leave_the_offsets_on_the_host():
    attention.upload = lambda tensor, device: tensor


def upload_from_pageable_memory():
    attention.upload = lambda tensor, device: tensor.to(device, non_blocking=True)


def gather_codes_as_floats():
    quantize._make_fsdp_copy_bits = lambda: None


def leave_the_head_unaligned():
    Head.aligned = lambda head: head


def _in_the_head(mistake):
    chunk = Head.chunk

    def faulty_chunk(head, hidden, targets, *args, **kwargs):
        mistake(hidden, head.weight, targets)
        return chunk(head, hidden, targets, *args, **kwargs)

    Head.chunk = faulty_chunk


def multiply_by_an_fp32_weight():
    _in_the_head(lambda hidden, weight, targets: hidden @ weight.float().T)


def read_a_value():
    _in_the_head(lambda hidden, weight, targets: targets.max().item())


def select_by_a_mask():
    _in_the_head(lambda hidden, weight, targets: hidden[targets >= 0])
