"""Gives the end-to-end tests the same environment and fixtures as those in tests/."""

import os
from pathlib import Path

import pytest

from tests.conftest import eight_devices, four_devices, private_home, pytest_sessionstart  # noqa: F401

USER_HOME = Path.home()
# The tests have a temporary home folder, but a model that was downloaded once stays in the user's cache.
os.environ.setdefault("HF_HOME", str(USER_HOME / ".cache/huggingface"))


@pytest.fixture
def user_home(monkeypatch):
    """Restores the user's home folder for a test that installs packages, as pip's settings and cache are there."""
    monkeypatch.setenv("HOME", str(USER_HOME))
