"""Answers small queries that are waiting for one model together, in one pass through the device."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

from leaveout_server.analysis.influence import Influences, Options, influence
from leaveout_server.analysis.question import MeasureChoice, ask
from leaveout_server.runtime.build import Served
from leaveout_server.runtime.metrics import Metrics
from leaveout_server.runtime.scheduler import compute_thread
from leaveout_server.storage.blocks import Block

_MOST_OWN_QUERIES = 16
_MOST_QUERIES = 256
_MOST_TOP_K = 1000

# The measure's name, and the results.
Answer = tuple[str, list[Influences]]


@dataclass
class _Waiting:
    block: Block
    wanted: Callable[[], bool]
    answer: Future[Answer | None] = field(default_factory=Future)


class Batcher:
    """Joins the calls that arrived while the device was busy. None waits in order to be batched."""

    def __init__(self, metrics: Metrics) -> None:
        self._sizes, self._lock = metrics.batch_calls, threading.Lock()
        self._open: dict[Hashable, list[_Waiting]] = {}

    @staticmethod
    def suits(served: Served, block: Block, options: Options) -> bool:
        plain = options.candidates is None and not (options.refine or options.tokens)
        small = len(block) <= _MOST_OWN_QUERIES and (options.top_k or served.contents.count) <= _MOST_TOP_K
        return plain and small

    def answer(
        self, served: Served, block: Block, choice: MeasureChoice, options: Options, wanted: Callable[[], bool]
    ) -> Answer | None:
        """None if the batch failed. Each caller then asks alone, so that an error reaches only the one at fault."""
        key = id(served), choice, options, tuple((column.dtype, column.shape[1:]) for column in block.columns())
        own = _Waiting(block, wanted)
        with self._lock:
            batch = self._open.get(key)
            leads = batch is None or sum(len(other.block) for other in batch) + len(block) > _MOST_QUERIES
            batch = self._open[key] = [] if batch is None or leads else batch
            batch.append(own)
        if not leads:
            return own.answer.result()

        def close() -> None:
            with self._lock:
                if self._open.get(key) is batch:
                    del self._open[key]

        def work() -> Answer:
            close()
            self._sizes.observe(len(batch))
            question = ask(served.engine, choice, served.rows_of(*(each.block for each in batch)))
            return question.name, list(influence(served.engine, question, options))

        try:
            name, results = compute_thread().run(work, lambda: any(each.wanted() for each in list(batch)))
        except Exception:
            close()
            for each in batch:
                each.answer.set_result(None)
            if len(batch) == 1:
                raise
            return None
        start = 0
        for each in batch:
            each.answer.set_result((name, results if len(batch) == 1 else _between(results, start, len(each.block))))
            start += len(each.block)
        return own.answer.result()


def _between(results: list[Influences], start: int, count: int) -> list[Influences]:
    parts = []
    for found in results:
        if start < len(found) and start + count > 0:
            parts.append(found.part(max(0, start), start + count))
        start -= len(found)
    return parts
