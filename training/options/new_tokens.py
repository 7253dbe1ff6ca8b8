"""Under LoRA, finds the special tokens whose rows of the embedding must train along with the adapters."""

from isotrain.checkpoint import Run, stop_ids_of
from isotrain.checkpoint.edges.assets import ADAPTER_CONFIG
from isotrain.data import Corpus
from isotrain.modeling.edges.hf_config import HFConfig


def unseen_tokens(run: Run, hf_config: HFConfig, corpus: Corpus) -> list[int]:
    """Returns the special tokens of the data, if the model may not know them. A stored run keeps its own choice."""
    stored = run.stored_settings(ADAPTER_CONFIG).get("trainable_token_indices")
    if stored:
        return list(next(iter(stored.values())))
    template = corpus.text_tokenizer.template if corpus.trains_on_chats else None
    is_base = template and not corpus.text_tokenizer.came_with_template
    has_new_stop = not stop_ids_of(run.config.model, hf_config, []) >= set(corpus.stop_ids)
    goes_on = run.checkpoint and run.checkpoint.fingerprints["chat template"] == run.fingerprints["chat template"]
    if goes_on or not corpus.encoder.packs or not (is_base or has_new_stop):
        return []
    return sorted({*corpus.stop_ids, *corpus.tokenizer.convert_tokens_to_ids(template.delimiters if template else [])})
