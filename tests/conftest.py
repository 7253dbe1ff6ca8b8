import os

import pytest
import torch
import transformers

pytest.register_assert_rewrite("support", "support.ranks")

from dry.shim import why_unavailable  # noqa: E402
from support import write_jsonl  # noqa: E402
from support.models import save_tiny_model  # noqa: E402
from support.reference import base_settings, token_rows  # noqa: E402

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking whether there is a GPU must not spoil later forks
os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if item.get_closest_marker("dry") and (reason := why_unavailable()):
        pytest.skip(reason)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tokens(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "tokens.jsonl", token_rows(60))


@pytest.fixture(scope="session")
def settings(tiny, tokens):
    """Four packed steps of a tiny Qwen3."""
    return base_settings(tiny, tokens, train__max_steps=4)
