#!/bin/sh
# SSH_ASKPASS names one program, with no arguments. It is here because /tmp may be mounted noexec.
exec "$JUPYTER_PREEMPT_ASKPASS_PYTHON" -I -S "${0%.sh}.py" "$@"
