"""How an attempt can end."""

# How an attempt ended, as its `exit` event says.
SUCCEEDED = "succeeded"
FAILED = "failed"
EVICTED = "evicted"
CRASHED = "crashed"  # No attempt reports this. It is how a status names some that were `KILLED`.
KILLED = "killed"
TIME_LIMIT = "time-limit"
MAX_TIME = "max-time"
SUPERSEDED = "superseded"
RECHECKED = "rechecked"  # The next starts at once from the same checkpoint, to be compared with it.

OUT_OF_MEMORY = "The job ran out of memory. Resume it with a larger --mem."

LEFT_ON_NOTICE = 75  # EX_TEMPFAIL: the exit status of an attempt that should be started again.
