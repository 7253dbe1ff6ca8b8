import logging

import pytest


@pytest.fixture
def warnings(monkeypatch):
    """Gives the list of the warnings that are logged from now on."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("isotrain")
    monkeypatch.setattr(logger, "handlers", [handler])
    level = logger.level
    logger.setLevel(logging.WARNING)
    yield messages
    logger.setLevel(level)
