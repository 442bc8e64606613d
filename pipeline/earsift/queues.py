"""Limiting the number of concurrently running work items."""

from collections.abc import Callable, Iterable, Iterator


def iterate_bounded[T](
    submissions: Iterable[T],
    is_full: Callable[[list[T]], bool],
    select_index: Callable[[list[T]], int] = lambda _: 0,
) -> Iterator[T]:
    """Yield the items of `submissions`, reading ahead until `is_full(queue)`.

    `submissions` is a lazy iterable that starts work as it produces each item. `select_index(queue)` returns
    the index of the item to yield next; the default is first in, first out.
    """
    queue: list[T] = []
    for item in submissions:
        queue.append(item)
        while queue and is_full(queue):
            yield queue.pop(select_index(queue))
    while queue:
        yield queue.pop(select_index(queue))
