import itertools

from rigs.jobs import folder_of, record_of

from jupyter_preempt.api.submit import prepare
from jupyter_preempt.api.sweep import Sweep, store_of
from jupyter_preempt.formats.attempt_report import read_attempts
from jupyter_preempt.model.options import parse_options


def queue_sweep(code, *axes, on=None, **options):
    order = prepare.SubmitOptions(parse_options(options), name="sweep", profile=on, sweep=axes)
    first = prepare.prepare_text(order, code, "<cell 1>").queue()[0]
    return Sweep(store_of(first), record_of(first).sweep)


def most_at_once(sweep):
    attempts = [a for job in sweep.jobs for a in read_attempts(folder_of(job).layout)]
    changes = sorted(pair for a in attempts for pair in ((a.started, 1), (a.last_seen, -1)))
    return max(itertools.accumulate(change for _, change in changes))
