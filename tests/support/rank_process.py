"""What runs inside a rank that `support.ranks` has launched."""

import functools
import gc
import importlib
import os
import runpy
import signal
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

_MAX_CALLS = 200  # bounds whatever a long-lived rank still leaks
_CACHED_FUNCTION = type(functools.cache(print))


def _call(environment, log, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)
    torch.set_num_threads(1)
    place, name = function
    scope = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    return scope[name](*arguments)


def run_once(environment, log, function, arguments):
    """Is the whole life of a fresh rank."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the suite itself may run under nohup
    sys.exit(_call(environment, log, function, arguments))


def serve(connection):
    """Is the whole life of a pooled rank: it answers each call with an exit status.

    The process ends instead, with that status as its exit code, when it can't be made as good as new. An exception
    ends it too, with the usual traceback.
    """
    os.fsync = lambda descriptor: None  # no test cuts the power
    # The libraries' objects stay frozen and a run's are not, so the collection after each call is quick and complete.
    freeze = gc.freeze
    gc.freeze = gc.unfreeze = lambda: None
    for calls in range(1, _MAX_CALLS + 1):
        try:
            folder, *call = connection.recv()
        except (EOFError, KeyboardInterrupt):
            return
        os.chdir(folder)
        with _forgetting_user_modules(), warnings.catch_warnings():
            try:
                status = _call(*call)
            except SystemExit as request:
                status = request.code
        if calls == _MAX_CALLS or not isinstance(status, int | None) or _has_lasting_state():
            sys.exit(status)
        _reset()
        freeze()  # what is left, such as the modules that this call imported
        connection.send(status or 0)


def _has_lasting_state():
    """Tells whether the call compiled something, started wandb's service or imported a model's own code."""
    has_compiled = any(torch._dynamo.utils.counters.values())
    return has_compiled or "WANDB_SERVICE" in os.environ or "transformers_modules" in sys.modules


@contextmanager
def _forgetting_user_modules():
    """A user's file of rewards puts its folder on the path, and may import the files beside it."""
    path, modules = list(sys.path), set(sys.modules)
    yield
    added = {Path(folder) for folder in sys.path if folder not in path}
    for name in set(sys.modules) - modules:
        file = vars(sys.modules[name]).get("__file__")
        # The working directory may be among those folders, and hold isotrain and its libraries.
        is_users = file and not name.startswith("isotrain.") and "site-packages" not in Path(file).parts
        if is_users and added.intersection(Path(file).parents):
            del sys.modules[name]
    sys.path[:] = path


def _reset():
    """Undoes what a run does to its process."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from transformers.utils.logging import warning_once

    if dist.is_initialized():  # a run that fails leaves this to its exit
        dist.destroy_process_group()
    _clear_sharding_prop_cache()  # it holds meshes, and with them the old process groups
    torch.use_deterministic_algorithms(False)
    torch.utils.deterministic.fill_uninitialized_memory = True
    warning_once.cache_clear()
    for name, module in list(sys.modules.items()):
        if name.startswith("isotrain."):
            for value in vars(module).values():
                if isinstance(value, _CACHED_FUNCTION):
                    value.cache_clear()
    gc.collect()  # closes the files that the run left open, such as its folder's lock
    sys.stdout.flush()
    sys.stderr.flush()
