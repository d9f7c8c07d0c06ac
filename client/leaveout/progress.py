"""Progress bars, shown on a terminal or in a notebook once work has taken half a second."""

from typing import Any


def progress_bar(description: str, total: int, **options: Any) -> Any:
    from tqdm.auto import tqdm

    return tqdm(desc=description, total=total or None, delay=0.5, leave=False, disable=None, **options)
