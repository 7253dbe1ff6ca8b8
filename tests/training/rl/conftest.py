import pytest

from support.rl import rl_settings, save_policy


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("policy"), attention_dropout=0.5)


@pytest.fixture(scope="session")
def rl(policy, tmp_path_factory):
    """Three steps of three prompts."""
    return rl_settings(policy, tmp_path_factory.mktemp("prompts"))
