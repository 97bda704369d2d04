from surefoot.server.chat.store import ResponseStore, StoredResponse

TEN_BYTES = StoredResponse(b"12345", b"67890")


def test_each_key_forgets_only_its_own_least_recently_used():
    store = ResponseStore(max_bytes=25)
    store.put(b"other", "x", TEN_BYTES)
    store.put(b"key", "a", TEN_BYTES)
    store.put(b"key", "b", TEN_BYTES)
    store.get(b"key", "a")
    store.put(b"key", "c", TEN_BYTES)

    assert [id for id in "abcx" if store.get(b"key", id)] == ["a", "c"]
    assert store.get(b"other", "x") == TEN_BYTES


def test_a_response_over_the_bound_evicts_nothing():
    store = ResponseStore(max_bytes=10)
    assert store.put(b"", "a", TEN_BYTES)
    assert not store.put(b"", "b", StoredResponse(b"1" * 11, b""))
    assert (store.get(b"", "a"), store.get(b"", "b")) == (TEN_BYTES, None)
