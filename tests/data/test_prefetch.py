import itertools
from contextlib import closing

from isotrain.data.edges.tail import Prefetcher


def test_the_caller_chooses_when_the_next_item_is_made():
    counter = itertools.count()
    with closing(Prefetcher(counter, depth=2)) as items:

        def made():
            return items.pool.submit(repr, counter).result()  # after all that is queued

        assert (next(items), made()) == (0, "count(2)")
        items.refill()
        assert (made(), next(items), made()) == ("count(3)", 1, "count(3)")
        assert [next(items) for _ in range(5)] == [2, 3, 4, 5, 6]
