"""What `ssh` runs when it has a question. It passes that to the connection daemon."""

import json
import os
import socket
import sys

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.connect(os.environ["JUPYTER_PREEMPT_ASKPASS_SOCKET"])
        question = {"text": sys.argv[1], "hint": os.environ.get("SSH_ASKPASS_PROMPT", "")}
        daemon.sendall(json.dumps(question).encode() + b"\n")
        answer = daemon.makefile("rb").readline()
    sys.stdout.buffer.write(answer)
    sys.exit(0 if answer else 1)
