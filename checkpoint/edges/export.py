"""The export: a Hugging Face folder that is the run's source with new weights, under its keys, types and files.

One process writes it, and holds about one block at a time. In a job, the other ranks only help to gather the tensors.
"""

import json
import logging
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from isotrain.checkpoint.edges import files
from isotrain.checkpoint.edges.assets import ADAPTER_CONFIG, CONFIG, WEIGHTS, WEIGHTS_INDEX, Source, json_file
from isotrain.checkpoint.edges.files import DTYPES, METADATA, Entry, Files, is_finite
from isotrain.checkpoint.edges.state import saved_tensors
from isotrain.common.errors import UserError, writing
from isotrain.common.hub_models import files_that_may_leave
from isotrain.common.seeds import derive_seed
from isotrain.configs.schema import Config, ModelConfig
from isotrain.modeling.edges.hf_config import is_multimodal
from isotrain.modeling.edges.meta_model import (
    HFModel,
    base_name,
    group_by_block,
    is_adapter,
    is_within,
    plain_copy,
    set_precision,
    stored_tensors,
    tied_names,
    unquantized_shapes,
)
from isotrain.modeling.edges.weights import StoredKeys, as_stored
from isotrain.parallel.edges.tensors import full_tensor
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

SHARD_BYTES = 2 * 2**30  # of a model that has no source's files to follow
_ROUNDED_AT_ONCE = 2**18  # elements, so that the temporaries stay in the processor's cache
_EXPORT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

Reader = Callable[[str], Tensor]  # returns a full tensor, given its name
Writer = Callable[[str, Tensor], None]  # writes a tensor, given its key


@dataclass
class Trained:
    """A run's result. `lm` gives only its structure, and `read` the `held` tensors, by their names in a checkpoint."""

    lm: HFModel
    config: ModelConfig
    assets: Files
    fingerprints: dict[str, str]
    seed: int
    step: int
    held: Collection[str]
    read: Reader
    is_source_checked: bool = False

    def __post_init__(self) -> None:
        self.source = Source.from_assets(self.assets)

    def reader(self, names: Iterable[str]) -> Reader:
        """Reads the model's tensors. Frozen ones come from the source: in memory they may be rounded, or quantised."""
        loaders = {}
        if frozen := [name for name in names if f"model.{name}" not in self.held]:
            from isotrain.checkpoint.options.frozen import frozen_weights

            loaders = frozen_weights(self, frozen)
        return lambda name: loaders[name]()[...] if name in loaders else self.read(f"model.{name}")

    def small_files(self, library: str) -> Files:
        """Returns those of the assets that loaders read, and a card."""
        card = self.source.card_for(library, self.fingerprints["task"], self.step)
        return files_that_may_leave(self.assets, self.assets.__getitem__) | card


def export_run(
    folder: Path, lm: HFModel, assets: Files, config: Config, fingerprints: dict[str, str], step: int, world: World
) -> None:
    """Writes `model/`, and with LoRA `adapter/`, from the weights in memory. Every rank calls this."""
    tensors = saved_tensors(lm, {})
    with world.sync_errors():
        if not world.is_main:
            while (name := world.broadcast("")) is not None:
                if name:
                    full_tensor(tensors[name])
            return
        with _gathering(tensors, world, config.train.timeout_minutes) as gather:
            trained = Trained(lm, config.model, assets, fingerprints, config.train.seed, step, tensors, gather)
            if config.model.lora.enable:
                from isotrain.checkpoint.options.frozen import export_adapter

                export_adapter(folder / "adapter", trained)
            # The run may have no checkpoint, so its work must not be lost for want of a part that it never used.
            export_model(folder / "model", trained, config.train.checkpoint.export_dtype, may_leave_out=True)
    log.info(f"Exported the model to {folder / 'model'}.")


@contextmanager
def _gathering(tensors: dict[str, Tensor], world: World, timeout_minutes: float) -> Iterator[Reader]:
    """Lets the first rank ask the others for each tensor by name. None tells them that it is done.

    Sixty times in a time-out it sends an empty name, so that they give up only if it dies or freezes.
    """
    turn, has_ended = threading.Lock(), threading.Event()  # the two threads' collectives must not interleave

    def show_life() -> None:
        with suppress(RuntimeError):  # a rank has gone, which the main thread is about to find too
            while not has_ended.wait(timeout_minutes):
                with turn:
                    world.broadcast("")

    def gather(name: str) -> Tensor:
        with turn:
            return full_tensor(tensors[world.broadcast(name)])

    thread = threading.Thread(target=show_life, name="export", daemon=True)
    thread.start()
    try:
        yield gather
    finally:
        has_ended.set()
        thread.join()
        with suppress(RuntimeError):  # it would hide the error that is leaving the block
            world.broadcast(None)


def export_model(folder: Path, trained: Trained, dtype_name: str, may_leave_out: bool) -> None:
    """Writes the model with its adapters merged in.

    If the source has gone, the export fails, unless it `may_leave_out` the tensors that training never used.
    """
    lm, new_dtype = trained.lm, _EXPORT_DTYPES.get(dtype_name)
    with ExitStack() as stack:
        towers = []
        if is_multimodal(lm.config):
            from isotrain.modeling.options.multimodal import other_parts, with_towers

            stack.enter_context(with_towers(lm))
            towers = other_parts(lm)
        names = list(unquantized_shapes(lm, stored_tensors(lm)))
        if trained.source.headers and not trained.config.lora.adapter_path:  # a stored adapter may change a tower too
            names = [name for name in names if not is_within(name, towers)]
        read = trained.reader(names)
        if trained.config.lora.enable:
            from isotrain.modeling.options.lora import merging_reader

            read = merging_reader(lm, read)
        names = [name for name in names if not is_adapter(name)]

        layout = Layout(trained, set(map(base_name, names)), new_dtype)
        carried: Iterable[tuple[str, Tensor]] = ()
        if layout.carried:
            from isotrain.checkpoint.options.frozen import carry

            carried = carry(layout, trained, may_leave_out)
        small = trained.small_files("transformers") | layout.index_file(trained.assets.get(WEIGHTS_INDEX))
        small.pop(ADAPTER_CONFIG, None)
        if new_dtype:
            from isotrain.checkpoint.options.rewrites import with_dtype

            small[CONFIG] = with_dtype(small[CONFIG], new_dtype)

        # transformers may fuse several tensors of one block on disk. A tower's layers are no blocks, and are small.
        blocks = group_by_block(lm, [name for name in names if not is_within(name, towers)])
        with new_folder(folder, small, layout.entries, trained.source) as write:
            for block in [*blocks.values(), [name for name in names if is_within(name, towers)]]:
                layout.write({base_name(name): read(name).cpu() for name in block}, write)
            for key, tensor in carried:
                write(key, tensor)


class Layout:
    """Decides the key, file and type of the tensors `names`. `new_dtype` converts the model."""

    def __init__(self, trained: Trained, names: Collection[str], new_dtype: torch.dtype | None) -> None:
        self.plain = plain = plain_copy(trained.lm)
        self.seed = trained.seed
        self.of_source = {
            key: Entry(file, DTYPES[header[key]["dtype"]], tuple(header[key]["shape"]))
            for file, header in trained.source.headers.items()
            for key in header
            if key != METADATA
        }
        self.stored = dict(self.of_source)  # under the keys that the export has for them
        self.tensors = {x: tensor.detach().to("meta") for x, tensor in stored_tensors(plain).items() if x in names}
        self.keys_by_name: dict[str, list[str]] = {}  # of those stored as they are held; a tied one may have two
        self.source_keys: dict[str, str] = {}  # of the others, by the key that transformers would give them
        left_out = self._match_keys() | set(trained.source.dropped_keys)
        self.carried = [key for key in self.stored if key not in left_out]  # which training never held

        set_precision(plain.requires_grad_(False), torch.bfloat16)  # this leaves what must be exact, and the buffers
        rounded = {name for name, parameter in plain.named_parameters() if parameter.dtype == torch.bfloat16}
        self.exact_keys = self.as_stored({x: self.tensors[x] for x in self.tensors if x not in rounded}).keys()
        self.entries = self._make_entries(self._usual_dtype(json.loads(trained.assets[CONFIG])), new_dtype)
        self.stochastic_keys = self._find_stochastic_keys(trained)

    def _match_keys(self) -> set[str]:
        """Finds the source's keys for the model's tensors, and returns all those that these tensors replace."""
        theirs, ties = StoredKeys(self.plain, self.stored), tied_names(self.plain)
        for name, key in theirs.renamed.items():
            if ties.get(name, name) in self.tensors:
                self.keys_by_name.setdefault(ties.get(name, name), []).append(key)

        others = {name: tensor for name, tensor in self.tensors.items() if name not in self.keys_by_name}
        ours = StoredKeys(self.plain, as_stored(self.plain, others))
        if ours.renamed:  # there is a new head, which transformers 4 finds only if the other keys have their prefix
            for name, keys in self.keys_by_name.items():
                if keys == [name.removeprefix(f"{self.plain.base_model_prefix}.")]:
                    self.stored[name], self.keys_by_name[name] = self.stored.pop(keys[0]), [name]
        replaced = {key for keys in self.keys_by_name.values() for key in keys}
        for first in theirs.parts.keys() & self.tensors.keys():
            parts, our_parts = theirs.parts[first], ours.parts.get(first, [])
            replaced.update(key for key, _ in parts)
            if [pattern for _, pattern in our_parts] == [pattern for _, pattern in parts]:
                self.source_keys |= {our_key: key for (our_key, _), (key, _) in zip(our_parts, parts, strict=True)}
        return replaced

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns tensors by their keys, given those of one or more whole blocks by their names."""
        tensors = {name: x.reshape(self.tensors[name].shape) for name, x in tensors.items()}  # FSDP held no scalars
        stored = {key: tensor for name, tensor in tensors.items() for key in self.keys_by_name.get(name, ())}
        others = {name: tensor for name, tensor in tensors.items() if name not in self.keys_by_name}
        for key, tensor in as_stored(self.plain, others).items():
            key = self.source_keys.get(key, key)
            # transformers loads some experts in either orientation, and always saves them in its own.
            is_transposed = key in self.stored and tensor.ndim == 3 and self.stored[key].shape != tensor.shape
            stored[key] = tensor.mT if is_transposed else tensor
        return stored

    def _usual_dtype(self, fields: dict[str, str]) -> torch.dtype:
        """Returns the type of most stored weights. A config can misstate it, so its `fields` count only without any."""
        counts: Counter[torch.dtype] = Counter()
        for entry in self.of_source.values():
            counts[entry.dtype] += math.prod(entry.shape) * entry.dtype.is_floating_point
        stated: torch.dtype = getattr(torch, fields.get("dtype") or fields.get("torch_dtype") or "float32")
        return max(+counts, key=counts.__getitem__, default=stated)

    def _make_entries(self, usual_dtype: torch.dtype, new_dtype: torch.dtype | None) -> dict[str, Entry]:
        own, carried = self.as_stored(self.tensors), set(self.carried)
        entries = {}
        for key, (file, dtype, shape) in self.stored.items():
            # What the source or the model keeps more exact than the rest stays so, whatever type is asked for.
            is_exact = key in self.exact_keys or dtype != usual_dtype
            if new_dtype and dtype.is_floating_point:
                dtype = dtype if is_exact and dtype.itemsize > new_dtype.itemsize else new_dtype
            if key in own or key in carried:
                entries[key] = Entry(file, dtype, tuple(own[key].shape) if key in own else shape)
        last_file = max((entry.file for entry in self.stored.values()), default=WEIGHTS)
        for key in sorted(own.keys() - entries.keys()):
            is_exact = key in self.exact_keys or not own[key].is_floating_point()
            dtype = own[key].dtype if is_exact else new_dtype or usual_dtype
            entries[key] = Entry(last_file, dtype, tuple(own[key].shape))
        if self.stored:
            return entries
        file_of = split_state_dict_into_shards_factory(
            entries,
            get_storage_size=lambda entry: entry.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=SHARD_BYTES,
        ).tensor_to_filename
        return {key: entry._replace(file=file_of[key]) for key, entry in entries.items()}

    def _find_stochastic_keys(self, trained: Trained) -> set[str]:
        """Where 16 bits hold the source's values exactly, rounding to nearest would undo every small update.

        But what a run in bf16 trains in full, it has itself rounded to nearest for each pass, and evaluated that way.
        """
        computed_in_bf16 = set()
        if trained.source.compute_dtype != "float32":
            held = {name: tensor for name, tensor in self.tensors.items() if f"model.{name}" in trained.held}
            computed_in_bf16 = self.as_stored(held).keys() - self.exact_keys
        keys = set()
        for key in self.stored.keys() & self.entries.keys():
            dtype = self.entries[key].dtype
            holds_source = dtype == self.stored[key].dtype or str(dtype).split(".")[1] in trained.source.narrow_dtypes
            if holds_source and (dtype == torch.float16 or (dtype == torch.bfloat16 and key not in computed_in_bf16)):
                keys.add(key)
        return keys

    def write(self, block: dict[str, Tensor], write: Writer) -> None:
        """Writes a block's tensors under their keys and in their types."""
        first_keys: dict[int, str] = {}  # a tied tensor must round alike under each of its keys
        for key, tensor in self.as_stored(block).items():
            dtype, first_key = self.entries[key].dtype, first_keys.setdefault(id(tensor), key)
            if key in self.stochastic_keys and tensor.dtype == torch.float32 and is_finite(tensor):
                tensor = round_stochastically(tensor, dtype, derive_seed(self.seed, "rounding", first_key))
            write(key, converted(key, tensor, dtype))

    def index_file(self, source_index: bytes | None) -> Files:
        """Returns the index of the files, which is the source's own if it still holds. A single file has none."""
        if source_index and self.entries == self.of_source:
            return {WEIGHTS_INDEX: source_index}
        if all(entry.file == WEIGHTS for entry in self.entries.values()):
            return {}
        index = json.loads(source_index or "{}")
        metadata = index.setdefault("metadata", {})
        metadata["total_size"] = sum(entry.nbytes for entry in self.entries.values())
        if "total_parameters" in metadata:
            now, before = (sum(math.prod(entry.shape) for entry in x.values()) for x in (self.entries, self.stored))
            metadata["total_parameters"] += now - before
        index["weight_map"] = {key: self.entries[key].file for key in sorted(self.entries)}
        return {WEIGHTS_INDEX: json_file(index)}


def round_stochastically(tensor: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Rounds a finite tensor up or down, by chances that make it right on average. What `dtype` can hold is kept.

    Random bits are added to those that are then dropped. They depend only on the seed and the element's place.
    """
    dropped = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps) - 1
    generator = np.random.PCG64(seed)
    rounded = torch.empty(tensor.shape, dtype=dtype)
    for values, target in zip(*(x.flatten().split(_ROUNDED_AT_ONCE) for x in (tensor, rounded)), strict=True):
        noise = generator.random_raw(len(values) // 4 + 1).view(np.uint16)[: len(values)] & dropped
        bits = values.view(torch.int32) + torch.from_numpy(noise.astype(np.int32))
        target.copy_((bits & ~dropped).view(torch.float32))
    return rounded


def converted(key: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = tensor.to("cpu", dtype)
    if not is_finite(tensor):
        raise UserError(f"{key} is not finite as {dtype}, so it was not exported. Try export_dtype fp32.")
    return tensor


@contextmanager
def new_folder(folder: Path, small: Files, entries: dict[str, Entry], source: Source) -> Iterator[Writer]:
    """Starts a folder with the `small` files. Once the block has written each of the `entries`, it appears complete."""
    entries_by_file: dict[str, dict[str, Entry]] = defaultdict(dict)
    for key, entry in entries.items():
        entries_by_file[entry.file][key] = entry
    with writing(folder), ExitStack() as stack:
        partial = files.staging(folder)
        stack.callback(files.remove, partial)
        files.write_files(partial, small)
        tensor_files = {}
        for name, its_entries in entries_by_file.items():
            metadata = source.headers.get(name, {METADATA: {"format": "pt"}})[METADATA]
            tensor_files[name] = files.TensorFile(files.place_in(partial, name), its_entries, metadata)

        def write(key: str, tensor: Tensor) -> None:
            file = tensor_files[entries[key].file]
            with open(file.path, "r+b") as stream:
                file.write(stream, key, tensor)

        yield write
        assert not any(file.unwritten for file in tensor_files.values()), "a tensor was never written"
        files.flush(*partial.rglob("*"))
        files.move_into_place(folder)
