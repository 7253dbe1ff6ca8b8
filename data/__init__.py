"""From files to batches. `files/` reads rows, `rows/` tokenises them, and the stream packs them into steps."""

from isotrain.data.batch import IGNORED, Batch, Sample
from isotrain.data.edges.corpus import Corpus
from isotrain.data.options.pairs import PairEncoder, RewardEncoder
from isotrain.data.rows.encoder import Encoder, TextEncoder

__all__ = ["IGNORED", "Batch", "Corpus", "Encoder", "PairEncoder", "RewardEncoder", "Sample", "TextEncoder"]
