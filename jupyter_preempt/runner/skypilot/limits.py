"""When a machine has to end its own bill, since the client may be off. Pure."""

from __future__ import annotations

from ...formats.bucket_mail import KEY_EXPIRES, UNUSED, Terms
from ..pod.folder import MAX_COST

TO_SAVE = 120.0  # Seconds in which an attempt that is told to stop has to have ended.


def reason_to_stop(terms: Terms, spent: float, price: float, now: float) -> str | None:
    """Why the job is to save and leave. `spent` is what the launch's machines have cost."""
    if terms.max_cost:
        price += terms.controller_price
        spent += terms.spent + terms.controller_price * max(0.0, now - terms.began) / 3600
        kept_back = min(terms.max_cost / 10, price * TO_SAVE / 3600)
        if spent >= terms.max_cost - kept_back:
            return MAX_COST
    return KEY_EXPIRES if terms.leave_at and now >= terms.leave_at else None


def reason_to_give_up(terms: Terms, used: float, now: float) -> str | None:
    """Why the machine is to go, whatever it still has. `used` is when it last did safe work."""
    if terms.expires and now >= terms.expires:
        return KEY_EXPIRES
    return UNUSED if now - used > terms.max_unused else None
