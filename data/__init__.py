"""From files to batches. `files/` reads rows, `rows/` tokenises them, and the stream packs them into steps."""

from isotrain.configs.aliases import moved_module
from isotrain.data.batch import IGNORED, Batch, Sample
from isotrain.data.corpus import Corpus
from isotrain.data.rows.encoder import Encoder, TextEncoder
from isotrain.data.rows.pairs import PairEncoder, RewardEncoder

__all__ = ["IGNORED", "Batch", "Corpus", "Encoder", "PairEncoder", "RewardEncoder", "Sample", "TextEncoder"]

for name in ("columnar", "container", "discovery", "manifest", "storage", "textual"):
    moved_module(f"isotrain.data.{name}", f"isotrain.data.files.{name}")
for name in ("encoder", "formats", "messages", "pairs", "prompts", "template", "tokenizer"):
    moved_module(f"isotrain.data.{name}", f"isotrain.data.rows.{name}")
