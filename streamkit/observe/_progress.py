"""A progress bar on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from streamkit.observe._stats import Stats, printable


@contextmanager
def progress_bar(total: int | None) -> Iterator[Callable[[Stats], None]]:
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError(
            "progress needs tqdm: install streamkit-video's extra 'progress'"
        ) from error

    class Bar(tqdm):  # type: ignore[misc, type-arg, unused-ignore]
        monitor_interval = 0  # or it would leave a thread

    with Bar(total=total, unit=" frames") as bar:

        def show(stats: Stats) -> None:
            bar.set_postfix_str(f"busiest: {printable(stats.bottleneck or 'none')}", refresh=False)
            bar.update(stats.stages[-1].consumed - bar.n)

        yield show
