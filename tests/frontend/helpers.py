import asyncio
import functools
import time
from collections import Counter
from types import SimpleNamespace

from surefoot import RequestOutputKind, SamplingParams
from surefoot.core.config import EngineConfig
from surefoot.core.messages import EngineInfo
from surefoot.frontend.requests.dispatcher import Dispatcher
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.requests.processor import InputProcessor
from surefoot.frontend.supervision.supervised import SupervisedEngine
from surefoot.frontend.text.model_text import ModelTexts
from surefoot.frontend.text.tokenizer import Tokenizer
from surefoot.options.args import engine_config
from tests import tiny

DELTA = RequestOutputKind.DELTA
SMALL = {"max_total_tokens": 4096, "max_num_seqs": 8, "threads": 1}


@functools.cache
def byte_level():
    return Tokenizer(tiny.tokenizer())


@functools.cache
def sentencepiece(decoder="llama"):
    """As Llama 2's: it adds BOS and a first space, and falls back to bytes."""
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, normalizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["▁The", "▁sky", "▁is", "▁blue", "▁▁"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁Theskyiblué.", *(word[:end] for word in words for end in range(2, 6))]
    vocabulary = {piece: id for id, piece in enumerate(dict.fromkeys(pieces))}
    merges = [(piece[:-1], piece[-1]) for piece in vocabulary if piece[0] == "▁" and piece[1:]]
    backend = Backend(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    fuse = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = {
        "llama": decoders.Sequence([*fuse, decoders.Strip(" ", 1, 0)]),
        "gemma": decoders.Sequence(fuse),
        "metaspace": decoders.Metaspace(),
    }[decoder]
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}"
    hf = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    return Tokenizer(hf)


def engine_info(vocab_size=tiny.VOCAB_SIZE, context=512, **config):
    sizes = {"max_num_seqs": 128, "max_num_batched_tokens": 512}
    config = EngineConfig(model="none", max_model_len=context, **sizes | config)
    return EngineInfo(config, context, vocab_size=vocab_size, pages=64, fingerprint="")


def running(replicas=1, **keywords):
    """A dispatcher whose replicas all have an engine, and then those."""
    dispatcher = Dispatcher(replicas, **keywords)
    for replica in dispatcher.replicas:
        dispatcher.join(replica, engine_info())
    return dispatcher, *dispatcher.replicas


def processor(tokenizer=None, **config):
    """The front's checks, without an engine."""
    tokenizer = tokenizer or byte_level()
    info = engine_info(tokenizer.size + 8, **config)
    return InputProcessor(ModelTexts(tokenizer, frozenset([2]), {}), info)


def state_of(prompt="The sky", tokenizer=None, reasoning=None, **params):
    request = Request(prompt, SamplingParams(**params), reasoning=reasoning)
    return processor(tokenizer).process([request], 0)[0]


def essence(output):
    """All that must not depend on how a request was run."""
    samples = [
        (c.index, c.text, c.token_ids, c.logprobs, c.cumulative_logprob, c.finish_reason)
        for c in output.outputs
    ]
    return samples, output.prompt_logprobs


def totals(llm):
    """An `LLM`'s counters and gauges as attributes, named as in /metrics but without the prefix."""
    sums = Counter()
    for metric in llm.get_metrics():
        sums[metric.name.split(":")[1]] += getattr(metric, "value", 0)
    return SimpleNamespace(**sums)


def supervised(model, **keywords):
    return SupervisedEngine(engine_config({"model": model} | keywords))


async def complete(engine, requests):
    """Each as a request of its own, all at once."""
    streams = [await engine.submit([request]) for request in requests]
    return [output for stream in streams for output in await stream.results()]


async def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)
