import tracemalloc
from array import array
from concurrent.futures import ThreadPoolExecutor

from replica.memo import MemoStore
from replica.protocol.namespace import CacheNamespace


def ids(number):
    return (array("I", [number] * 500),)


def test_threads_get_their_own_results_from_a_store_that_stays_within_its_bytes():
    def work(first):
        for number in range(first, first + 1000):
            assert memo.get(b"ids", b"%d" % number, lambda: ids(number)) == ids(number)  # noqa: B023

    tracemalloc.start()
    memo = MemoStore(max_bytes=500_000).memo()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, [0, 0, 500, 900]))
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 400_000 < size < 550_000


def test_a_result_in_use_stays_and_is_found_only_by_its_salt_and_kind():
    store = MemoStore(max_bytes=20_000)
    for number in range(100):
        assert store.memo(CacheNamespace("a")).get(b"ids", b"", lambda: ids(number)) == ids(0)  # noqa: B023
        store.memo(CacheNamespace("a")).get(b"ids", b"%d" % number, lambda: ids(1))
    assert store.memo(CacheNamespace("b")).get(b"ids", b"", lambda: ids(2)) == ids(2)
    assert store.memo(CacheNamespace("a")).get(b"other", b"", lambda: ids(3)) == ids(3)
