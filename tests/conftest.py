"""Keeps the tests away from the network and the user's files, and gives them several CPU devices."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

# JAX reads this when it is imported.
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# A bucket's client must not leave this machine, for data or for credentials.
os.environ.update(FSSPEC_GS_TOKEN="anon", FSSPEC_GCS_TOKEN="anon", STORAGE_EMULATOR_HOST="http://127.0.0.1:1")
os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:1", HF_DATASETS_OFFLINE="1")
os.environ.update(MAXTEXT_WEBHOOK_URL="", MAXTEXT_WEBHOOK_URL_FILE="")  # No test may call the person on call.


def pytest_sessionstart(session):
    from maxtext.runtime import hosts

    if not hosts.has_tpu():
        hosts.keep_libtpu_offline()


def on_devices(count):
    """Yields a function that calls a module-level function in a process with `count` CPU devices."""
    from tests.utils.test_helpers import use_cpu_devices

    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, use_cpu_devices, (count,)) as worker:
        yield lambda function, *arguments, **options: worker.submit(function, *arguments, **options).result()


@pytest.fixture(scope="session")
def four_devices():
    yield from on_devices(4)


@pytest.fixture(scope="session")
def eight_devices():
    yield from on_devices(8)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps the default caches out of the user's home, and shares one compilation cache between the tests."""
    root = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(root.parent if "PYTEST_XDIST_WORKER" in os.environ else root))
        yield
