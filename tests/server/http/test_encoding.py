import asyncio
import itertools
import json
import threading
import tracemalloc
from random import Random

from surefoot.frontend.requests.cancellation import run_cancellable
from surefoot.server.http.encoding import encode, encode_into, packed


def random_json(random, depth=4):
    items = [random_json(random, depth - 1) for _ in range(random.randrange(4) if depth else 0)]
    named = {f'"é{i}': item for i, item in enumerate(items)}
    return random.choice([items, items, named, named, None, 7, -0.5, "a\n🦙"])


def lazily(data, random):
    """The same data, with some lists as iterators and some parts packed."""
    if isinstance(data, dict):
        data = {key: lazily(value, random) for key, value in data.items()}
    elif isinstance(data, list):
        data = random.choice([list, iter])([lazily(item, random) for item in data])
    return packed(data) if random.random() < 0.1 else data


def test_encoding_in_parts_gives_the_same_json():
    random = Random(0)
    for data in (random_json(random) for _ in range(300)):
        encode_into(buffer := bytearray(), lazily(data, random))
        assert json.loads(buffer) == data
        assert buffer == encode(lazily(data, random))


def test_a_large_reply_takes_little_more_memory_than_its_bytes():
    content = {"choices": [{"logprobs": (packed({"a": "b" * 1000}) for _ in range(2000))}]}
    tracemalloc.start()
    encode_into(buffer := bytearray(), content)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2_000_000 < len(buffer) < peak < 1.3 * len(buffer)


def test_encoding_ends_when_its_client_leaves():
    begun, left, made = threading.Event(), threading.Event(), []

    def items():
        for item in itertools.islice(itertools.count(), 100):
            begun.set()
            left.wait(60)
            made.append(item)
            yield item

    async def main():
        task = asyncio.create_task(run_cancellable(lambda: encode_into(bytearray(), items())))
        await asyncio.to_thread(begun.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        left.set()

    asyncio.run(main())  # Waits for the thread.
    assert made == [0]
