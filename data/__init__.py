"""From files to batches. `files/` reads rows, `rows/` tokenises them, and the stream packs them into steps."""

from isotrain.data.batch import IGNORED, Batch, Sample
from isotrain.data.corpus import Corpus
from isotrain.data.rows.encoder import Encoder, TextEncoder
from isotrain.data.rows.pairs import PairEncoder, RewardEncoder

__all__ = ["IGNORED", "Batch", "Corpus", "Encoder", "PairEncoder", "RewardEncoder", "Sample", "TextEncoder"]
