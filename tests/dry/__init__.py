"""A pretend H100, on which isotrain's CUDA path runs with torch's CPU build.

Its tensors are plain tensors that say they are on `cuda:0`, so torch, FSDP, Dynamo and transformers all take their CUDA
branches. Each operation is checked by CUDA's rules and noted in a ledger. Then a CPU kernel computes its values, or,
when only counting, a meta kernel works out its shapes.

It can't see the numbers or the speed of real kernels, races between streams, NCCL, or a GPU's memory running out.
"""
