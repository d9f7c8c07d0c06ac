"""Progress bars, shown on a terminal or in a notebook once work has taken half a second."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any


def progress_bar(description: str, total: int, **options: Any) -> Any:
    from tqdm.auto import tqdm

    return tqdm(desc=description, total=total or None, delay=0.5, leave=False, disable=None, **options)


def shown(replies: Iterable[Any], progress_of: Callable[[Any], Any | None]) -> list[Any]:
    """Shows the replies that report progress, and returns the others."""
    with ExitStack() as stack:
        stage, bar, others = None, None, []
        for reply in replies:
            if (news := progress_of(reply)) is None:
                others.append(reply)
                continue
            if bar is None or news.stage != stage:
                stack.close()
                stage, bar = news.stage, stack.enter_context(progress_bar(news.stage, news.total))
            bar.update(news.done - bar.n)
    return others
