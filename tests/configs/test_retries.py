import errno
import fcntl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from maxtext.errors import InputError, Unavailable
from maxtext.storage import access, lease


def failing_three_times():
    failures = [ConnectionError("reset")] * 3

    def action():
        if failures:
            raise failures.pop()
        return "answer"

    return action


def test_turning_retries_off_affects_only_the_calling_thread(monkeypatch):
    monkeypatch.setattr(access, "retry_seconds", 60)
    monkeypatch.setattr(access, "FIRST_PAUSE", 0)
    with access.without_retries(), ThreadPoolExecutor(1) as pool:
        with pytest.raises(Unavailable, match=r"file: reset\. Start the job again") as raised:
            access.with_retries("file", failing_three_times())
        assert pool.submit(access.with_retries, "file", failing_three_times()).result() == "answer"
    assert raised.value.problem == "file: reset"
    assert access.with_retries("file", failing_three_times()) == "answer"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_the_lease_alone_guards_a_mount_without_locks(code, tmp_path, monkeypatch):
    def no_locks(*arguments):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    with closing(lease.Lease(tmp_path)), pytest.raises(InputError, match="Another job"):
        lease.Lease(tmp_path)
