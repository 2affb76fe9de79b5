import errno
import fcntl
import os

import pytest
from rigs.jobs import queue

from jupyter_preempt import PreemptError
from jupyter_preempt.store.jobs import Store


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK], ids=["Lustre", "NFS"])
def test_a_store_on_a_disk_with_no_locks_is_refused_with_the_fix(number, monkeypatch):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "lockf", refuse)
    with pytest.raises(PreemptError, match=r"gives no file locks.*Set JUPYTER_PREEMPT_HOME"):
        queue("pass")
    assert not Store().all()
