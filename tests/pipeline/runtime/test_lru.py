"""The cache that images and sessions share."""

from pipeline.runtime.lru import LruCache


def kept(cache):
    return "".join(key for key in "abc" if cache.get(key, touch=False))


def test_the_least_recently_used_value_goes_first():
    cache = LruCache(4, len)
    cache.put("a", "12")
    cache.put("b", "12")
    assert (cache.get("a"), cache.get("b", touch=False)) == ("12", "12")
    cache.put("c", "1")
    assert kept(cache) == "ac"


def test_a_value_that_is_put_again_counts_once_with_its_new_size():
    cache = LruCache(4, len)
    cache.put("a", [1])
    growing = cache.put("b", [1])
    for expected in "ab", "ab", "b", "":
        growing.append(1)
        cache.put("b", growing)
        assert kept(cache) == expected
