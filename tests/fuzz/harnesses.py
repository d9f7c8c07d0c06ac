"""The fuzzers' targets, and their one property: the only failure is a leaveout.Error."""

import warnings

import leaveout
from fuzz import decoders, graphs

HARNESSES = {
    "graph": graphs.interpret,
    "tensor": decoders.tensor,
    "queries": decoders.queries,
    "blob": decoders.blob,
    "table": decoders.table,
}


def is_accepted(harness, *arguments):
    with warnings.catch_warnings(action="ignore"):
        try:
            harness(*arguments)
        except leaveout.Error:
            return False
    return True
