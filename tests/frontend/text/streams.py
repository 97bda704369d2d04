"""Random tokens, and a sample that is fed with them."""

from surefoot.core.messages import Update

PHRASES = ["The sky", " is blue.", "안녕하세요", "🙂", "é", "\n", "  ", "\r\n", "<think>"]


def random_tokens(random, tokenizer, noise):
    tokens = []
    for _ in range(random.randrange(1, 10)):
        tokens += tokenizer.encode(random.choice(PHRASES), False)[random.random() < noise :]
        if random.random() < noise:
            tokens.append(random.choice([1, random.randrange(3, tokenizer.size)]))
    return tokens or [50]


def stream(request, tokens, random=None, finish="length"):
    """Feeds tokens in steps of one, or of random sizes. Returns the deltas and the whole."""
    sample, deltas, at = request.samples[0], [], 0
    while not sample.finish_reason:
        step = tokens[at : at + (random.randint(1, 6) if random else 1)]
        at += len(step)
        update = Update(0, step, finish=finish if at == len(tokens) else None)
        if request.stops:
            sample.find_stop(update)
        sample.extend(update)
        deltas.append(sample.delta().text)
    return deltas, sample.whole(0)
