"""Keeps a child of the job's process alive through a notice."""

from __future__ import annotations

import os
import signal
import threading


def obey_only_parent(parent: int | None = None) -> None:
    """Ignore SIGTERM from all but the parent, whose current step and checkpoint need this process."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def listen() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid not in (parent, os.getppid()):
            pass
        if parent:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
            signal.raise_signal(signal.SIGTERM)
        else:
            os._exit(0)

    threading.Thread(target=listen, name="preempt", daemon=True).start()
