"""python -c THIS FOLDER: hands the request on its input to an attempt, and prints the reply.

FOLDER is the attempt's `exec` folder. The job takes a request that is no longer touched to be
withdrawn. This prints an empty line while it waits, and so ends when its sender has gone.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    following = folder.parent.with_name(str(int(folder.parent.name) + 1))
    request = folder / f"{time.time_ns()}-{os.urandom(4).hex()}.request"
    draft, reply = request.with_suffix(".draft"), request.with_suffix(".reply")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        draft.write_bytes(sys.stdin.buffer.readline())
        draft.rename(request)
        while reply.name not in os.listdir(folder):
            if following.name in os.listdir(following.parent):
                sys.exit(1)
            os.utime(request)
            print(flush=True)
            time.sleep(0.1)
        sys.stdout.buffer.write(reply.read_bytes())
        sys.stdout.flush()  # Once the request has gone, the job may end, and this with it.
    finally:
        for path in (request, reply):
            with contextlib.suppress(OSError):
                path.unlink()
