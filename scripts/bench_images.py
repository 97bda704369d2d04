"""Times the first token of a question about an image, on running servers that take turns.

    python scripts/bench_images.py http://127.0.0.1:8000 http://127.0.0.1:8080 --size 1024 768

Every round has a new picture, so no cache helps. Ratios are paired, and against the first server.
"""

import argparse
import base64
import io
import time
from statistics import median

import httpx
import numpy as np
from PIL import Image


def question(size: tuple[int, int]) -> dict[str, object]:
    colours = np.random.default_rng().integers(0, 256, (30, 40, 3), np.uint8)
    Image.fromarray(colours).resize(size).save(file := io.BytesIO(), "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    image = {"type": "image_url", "image_url": {"url": url}}
    content = [image, {"type": "text", "text": "Describe this image."}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--size", type=int, nargs=2, default=[1024, 768])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    seconds: dict[str, list[float]] = {url: [] for url in arguments.urls}
    tokens = {}
    for round in range(arguments.rounds):
        body = question(tuple(arguments.size))
        for url in arguments.urls[:: -1 if round % 2 else 1]:
            began = time.perf_counter()
            reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None)
            seconds[url].append(time.perf_counter() - began)
            tokens[url] = reply.raise_for_status().json()["usage"]["prompt_tokens"]
    for url, own in seconds.items():
        ratios = [a / b for a, b in zip(own, seconds[arguments.urls[0]], strict=True)]
        print(
            f"{url}: {tokens[url]} prompt tokens, {median(own):.2f} s, "
            f"{median(ratios):.2f} times the first ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
