"""Errors that the server tells apart, and that callers see only as their status."""

from leaveout.wire.errors import ResourceExhausted


class OverBudget(ResourceExhausted):
    """A version needs more than the device's budget. Unlike memory that just ran out, it will next time too."""
