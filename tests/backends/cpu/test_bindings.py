"""What the bindings refuse. `make sanitize` shows that what they accept stays in bounds."""

import gc
import weakref
from random import Random

import msgspec
import numpy as np
import pytest

from surefoot.backends.cpu import isa as instruction_sets
from surefoot.core.batch import Branch, Replay, Span
from surefoot.core.draws import Draw, Report, Sampling

INT_MAX = 2**31 - 1
SPAN = Span([1], 0, [3, 9], [Branch(4, [0])], window_pages=[1], saves=[(1, 0), (2, 1)])
SAMPLING = Sampling(
    logit_bias={1: 2.0}, repetition_penalty=1.2, temperature=0.8, min_p=0.01, top_k=5, top_p=0.9
)
DRAW = Draw(1, 7, SAMPLING, 8, [1, 2, 2], 1, [3], b"\xff", Report(2, [5]))
changed = msgspec.structs.replace


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def octets(*shape):
    return np.ones(shape, np.uint8)


def routes(*ids):
    return np.array([[*ids, *[0.5] * len(ids)]] * 4, np.float32)


def misaligned(array):
    return np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)


def good_calls(native, folder):
    """For each binding, a function that calls it and the arguments, in order, of a good call."""
    machine, formats, silu = native.Machine(2), native.Format, native.Activation.silu

    def matrix(outputs, inputs, gated=False):
        values = floats(outputs, inputs).view(np.uint8)
        return native.Matrix(machine, formats.float32, values, None, silu, gated)

    def cache():
        return native.KVCache(formats.bfloat16, 2, 1, 8, 8)

    def recurrent(kind, **arguments):
        """A good call that makes a cache, and the cache."""
        return binding(lambda *values: bool(kind(*values)), **arguments), kind(*arguments.values())

    def exchange(name, rank=0, size=1):
        (folder / name).touch()
        return native.Exchange(str(folder / name), rank, size)

    def binding(function, /, **arguments):
        return function, arguments

    def op(name, width=8, **arguments):
        def record_and_run(*values):
            *inputs, out, batch, count = values
            program = native.Program()
            getattr(program, name)(*inputs, out)
            rows.load(batch)
            program.run(machine, count)

        return binding(record_and_run, **arguments, out=floats(4, width), batch=[SPAN], count=3)

    def pack_and_use(*values):
        packed, program = native.Matrix(*values), native.Program()
        program.linear(floats(3, 40), packed, None, out := floats(3, packed.width))
        program.run(machine, 3)
        return out.tobytes()

    x, vector, table, rows = floats(4, 8), floats(8), matrix(10, 8), native.Rows()
    alone, heads = exchange("alone"), dict(heads=1, head_dim=8)
    slots = dict(states=2, scratch=3)
    make_convolution, convolution = recurrent(
        native.Convolution, weight=floats(4, 8), bias=vector, activation=silu, **slots
    )
    make_scan, scan = recurrent(
        native.LinearAttention,
        **dict(heads=2, key_heads=1, key_dim=3, value_dim=4, a=-abs(floats(2)), dt_bias=floats(2)),
        **dict(d=floats(2), least_dt=0.0, most_dt=9.0, **slots),
    )
    return {
        "Machine": binding(lambda threads: native.Machine(threads).progress, threads=2),
        "Exchange": binding(lambda *seat: exchange("other", *seat).leave(), rank=1, size=2),
        "sum": binding(alone.sum, part=x, out=floats(4, 8)),
        "gather": binding(alone.gather, part=x, widths=[8], out=floats(4, 8)),
        "Matrix": binding(
            pack_and_use,
            **dict(machine=machine, format=formats.int4, values=octets(6, 64), bias=floats(6)),
            **dict(activation=silu, gated=True, scale_format=formats.float32),
            **dict(scales=floats(6, 2).view(np.uint8), group_size=32, zeros=octets(6, 2)),
            **dict(order=np.arange(64, dtype=np.int32) % 40, output_scales=floats(6)),
        ),
        "KVCache": binding(
            lambda *shape: bool(native.KVCache(*shape)),
            format=formats.float16,
            pages=2,
            **heads,
            value_dim=8,
        ),
        "Convolution": make_convolution,
        "LinearAttention": make_scan,
        "replay": binding(
            native.replay, machine=machine, caches=[convolution, scan], replays=[Replay(1, [0, 2])]
        ),
        "page_bytes": binding(
            native.KVCache.page_bytes, format=formats.float16, **heads, value_dim=8
        ),
        "quantize": binding(
            native.quantize,
            **dict(machine=machine, weights=floats(3, 40), bits=4),
            **dict(out=octets(3, 40), out_scales=octets(3, 4)),
        ),
        "copy_slots": binding(
            native.copy_slots, machine=machine, caches=[cache(), cache()], sources=[0], targets=[63]
        ),
        "draw": binding(native.draw, machine=machine, logits=x, draws=[DRAW]),
        "rank": binding(native.rank, machine=machine, logits=x, draws=[DRAW], count=2),
        "score": binding(
            native.score, machine=machine, logits=x, rows=[3], tokens=[7], report=DRAW.report
        ),
        "embed": op("embed", table=table, rows=rows, scale=2.0, first=None),
        "embed a shard": op("embed", table=table, rows=rows, scale=2.0, first=4),
        "add_positions": op("add_positions", x=x, table=table, rows=rows),
        "concat": op("concat", 11, parts=[x, floats(4, 3)]),
        "columns": op("columns", 5, x=x, first=3),
        "add": op("add", x=x, y=floats(5, 8)),
        "activate": op("activate", x=x, bias=vector, activation=silu),
        "multiply": op("multiply", x=x, y=floats(4, 1)),
        "scale": op("scale", x=x, weight=vector),
        "convolve_blocks": op(
            "convolve_blocks", x=x, kernel=floats(2, 8), adjustments=floats(4, 4), size=3
        ),
        "soft_cap": op("soft_cap", cap=30.0),
        "rms_norm": op("rms_norm", x=x, weight=vector, eps=1e-5, groups=2),
        "layer_norm": op("layer_norm", x=x, weight=vector, bias=vector, eps=1e-5),
        "linear": op("linear", 10, x=x, matrix=table, residual=floats(4, 10)),
        "route": op(
            "route",
            4,
            **dict(router_logits=x, top_k=2, renormalize=True, sigmoid=True, bias=vector),
            **dict(groups=4, top_groups=2, scale=2.5, expert_scales=vector),
        ),
        "experts": op(
            "experts",
            **dict(x=x, routes=routes(1, 0), ups=[matrix(12, 8, True)] * 2),
            **dict(downs=[matrix(8, 6)] * 2, residual=x),
        ),
        "the experts' ups": op(
            "experts",
            12,
            **dict(
                x=x, routes=routes(1, 0), ups=[matrix(12, 8, True)] * 2, downs=[], residual=None
            ),
        ),
        "the experts' downs": op(
            "experts",
            **dict(x=x, routes=routes(1, 0), ups=[], downs=[matrix(8, 4)] * 2, residual=x),
        ),
        "linear_per_head": op("linear_per_head", x=x, matrices=[matrix(4, 4)] * 2),
        "sum_ranks": op("sum_ranks", x=x, exchange=alone),
        "join_ranks": op("join_ranks", x=x, exchange=alone, widths=[4], runs=2),
        "call": op("call", x=x, function=lambda part, out: np.copyto(out, part)),
        "attention": op(
            "attention",
            16,
            **dict(qkv=floats(4, 32), rows=rows, cache=cache(), heads=2, scale=0.3, window=40),
            **dict(skip=1, rope=floats(40, 8), q_norm=vector, k_norm=vector, norm_eps=1e-5),
            **dict(borrows=False, sinks=floats(2), latent=False),
            **dict(bidirectional=True, position_bias=floats(2, 3)),
        ),
        "convolve": op("convolve", x=x, rows=rows, cache=convolution),
        "linear_attention": op(
            "linear_attention", qkv=floats(4, 14), gates=floats(4, 2), rows=rows, cache=scan
        ),
    }


@pytest.fixture
def calls(isa, tmp_path):
    return good_calls(instruction_sets.kernels(isa), tmp_path)


def batch(**changes):
    return {"batch": [changed(SPAN, **changes)]}


def draws(**changes):
    return {"draws": [changed(DRAW, **changes)]}


TOO_WIDE = np.empty((0, 2**32 + 8), np.float32)  # As an int, its width is a good one.
SHARED = floats(5, 8)
BYTES = floats(3, 40).view(np.uint8).ravel()
MISTAKES = [
    ("Machine", dict(threads=0), "1 to 4096 threads"),
    ("Machine", dict(threads=INT_MAX), "1 to 4096 threads"),
    ("Exchange", dict(rank=2), "outside the group"),
    ("Exchange", dict(size=INT_MAX), "more than 4096 ranks"),
    ("sum", dict(out=floats(8, 4)), "shaped like its parts"),
    ("sum", dict(part=SHARED[1:], out=SHARED[:4]), "overlaps"),
    ("gather", dict(widths=[]), "needs a width"),
    ("gather", dict(widths=[-8]), "out of range"),
    ("gather", dict(part=SHARED[1:], out=SHARED[:4]), "overlaps"),
    ("Matrix", dict(format=99), "incompatible"),
    ("Matrix", dict(values=floats(6, 64)), "incompatible"),
    ("Matrix", dict(values=np.empty((2**32 + 6, 0), np.uint8)), "too long"),
    ("Matrix", dict(bias=floats(5)), "one value per output"),
    ("Matrix", dict(output_scales=floats(5)), "one value per output"),
    ("Matrix", dict(scales=misaligned(octets(6, 8))), "not aligned"),
    ("Matrix", dict(group_size=16), "whole blocks"),
    ("Matrix", dict(group_size=64), "do not match the groups"),
    ("Matrix", dict(group_size=INT_MAX), "too large"),
    ("Matrix", dict(order=np.empty(0, np.int32)), "one input per column"),
    ("Matrix", dict(order=np.full(64, -1, np.int32)), "negative"),
    ("Matrix", dict(order=np.full(64, 40, np.int32)), "does not fit the matrix"),
    ("Matrix", dict(order=np.full(64, 2**32)), "incompatible"),
    ("KVCache", dict(pages=0), "empty"),
    ("KVCache", dict(pages=INT_MAX), "too many pages"),
    ("KVCache", dict(value_dim=0), "size of a head"),
    ("KVCache", dict(heads=INT_MAX), "number of heads"),
    ("KVCache", dict(head_dim=INT_MAX), "size of a head"),
    ("Convolution", dict(weight=floats(33, 8)), "1 to 32 taps"),
    ("Convolution", dict(weight=floats(4, 0), bias=None), "needs a channel"),
    ("Convolution", dict(bias=floats(7)), "wrong length"),
    ("Convolution", dict(states=-1), "negative"),
    ("Convolution", dict(scratch=INT_MAX), "too many slots"),
    ("LinearAttention", dict(key_heads=3), "must divide the heads"),
    ("LinearAttention", dict(key_dim=0), "size of a head"),
    ("LinearAttention", dict(d=floats(0)), "wrong length"),
    ("LinearAttention", dict(most_dt=-1.0), "out of order"),
    ("replay", dict(caches=[None]), "missing"),
    ("replay", dict(replays=[Replay(-1, [0])]), "state's slot lies outside"),
    ("replay", dict(replays=[Replay(0, [3])]), "scratch slot lies outside"),
    ("replay", dict(replays=[Replay(0, [0]), Replay(0, [1])]), "named twice"),
    ("page_bytes", dict(heads=-1), "number of heads"),
    ("quantize", dict(bits=5), "4 or 8 bits"),
    ("quantize", dict(out=octets(3, 80)[:, ::2]), "incompatible"),
    ("quantize", dict(out_scales=misaligned(octets(3, 4))), "not aligned"),
    (
        "quantize",
        dict(weights=BYTES.view(np.float32).reshape(3, 40), out=BYTES[:120].reshape(3, 40)),
        "overlaps",
    ),
    ("copy_slots", dict(caches=[None]), "missing"),
    ("copy_slots", dict(targets=[64]), "outside the KV"),
    ("copy_slots", dict(sources=[2**32]), "sources has the wrong type, or is out of range"),
    ("copy_slots", dict(sources=np.zeros((1, 1), np.int32)), "sources has the wrong type"),
    ("draw", draws(row=4), "outside the logits"),
    ("draw", draws(position=-1), "position is negative"),
    ("draw", draws(vocab_size=-1), "vocab_size is negative"),
    ("draw", draws(prompt_length=-1), "prompt_length is negative"),
    ("draw", draws(report=Report(-1)), "top is negative"),
    ("draw", draws(report=Report(token_ids=[8])), "outside the logits"),
    ("draw", draws(report=Report(mode="logprobs")), "mode is unknown"),
    ("draw", draws(sampling=Sampling(seed=-1)), "seed has the wrong type, or is out of range"),
    ("rank", dict(count=-1), "negative"),
    ("score", dict(tokens=[8]), "outside the logits"),
    ("score", dict(rows=[]), "needs one token"),
    ("embed", dict(table=None), "incompatible"),
    ("embed", dict(first=-INT_MAX), "first token is negative"),
    ("embed", dict(count=2), "another number of rows"),
    ("embed", batch(tokens=[3, 10]), "outside the vocabulary"),
    ("embed", batch(tokens=[3, -1]), "negative"),
    ("add_positions", batch(start=8), "past the limit"),
    ("concat", dict(parts=[SHARED[1:]], out=SHARED[:4]), "overlaps"),
    ("add", dict(count=5), "more rows"),
    ("add", dict(x=floats(8, 4).T), "incompatible"),
    ("add", dict(x=misaligned(floats(4, 8))), "not aligned"),
    ("add", dict(x=TOO_WIDE, y=TOO_WIDE, out=TOO_WIDE, count=0), "too wide"),
    ("rms_norm", dict(weight=floats(7)), "wrong length"),
    ("rms_norm", dict(weight=SHARED[0], out=SHARED), "overlaps"),
    ("linear", dict(x=floats(4, 9)), "does not fit the matrix"),
    ("linear", dict(x=TOO_WIDE, count=0), "too wide"),
    ("linear", dict(residual=floats(2, 10)), "more rows"),
    ("multiply", dict(y=floats(4, 2)), "wrong width"),
    ("rms_norm", dict(groups=3), "must divide the width"),
    ("route", dict(top_k=5, out=floats(4, 10)), "top_k"),
    ("route", dict(groups=3), "must divide the experts"),
    ("route", dict(groups=8), "needs two experts"),
    ("route", dict(top_groups=5), "top_groups"),
    ("route", dict(bias=floats(7)), "wrong length"),
    ("route", dict(expert_scales=floats(7)), "wrong length"),
    ("scale", dict(weight=floats(7)), "wrong length"),
    ("convolve_blocks", dict(adjustments=floats(4, 6)), "do not match the kernel"),
    ("convolve_blocks", dict(size=0), "cannot be empty"),
    ("soft_cap", dict(cap=0.0), "must be positive"),
    ("experts", dict(routes=routes(0, 2)), "does not exist"),
    ("experts", dict(routes=routes(0, np.nan)), "does not exist"),
    ("experts", dict(routes=routes(1, 1)), "twice"),
    ("experts", dict(routes=floats(4, 3)), "needs a weight"),
    ("experts", dict(downs=[None, None]), "does not fit an expert"),
    ("experts", dict(x=SHARED, out=SHARED), "overlaps"),
    ("linear_per_head", dict(matrices=[]), "no matrices"),
    ("linear_per_head", dict(x=floats(4, 12)), "wrong width"),
    ("attention", dict(heads=0), "number of heads"),
    ("attention", dict(window=0), "window"),
    ("attention", dict(skip=-64), "skipped positions"),
    ("attention", dict(rope=floats(40, 10)), "rope does not fit"),
    ("attention", dict(rope=floats(2, 8)), "past the limit"),
    ("attention", dict(borrows=True), "wrong width"),
    ("attention", dict(latent=True), "wrong width"),
    ("attention", dict(sinks=floats(3)), "wrong length"),
    ("attention", dict(position_bias=floats(2, 4)), "odd number"),
    ("attention", dict(position_bias=floats(1, 3)), "each head"),
    ("attention", batch(bidirectional=[(-1, 2)]), "within its chain"),
    ("attention", batch(pages=[2], window_pages=None), "outside the KV"),
    ("attention", batch(window_pages=[-1]), "outside the KV"),
    ("attention", batch(window_pages=[]), "do not cover"),
    ("attention", batch(start=31), "do not cover"),
    ("attention", batch(start=INT_MAX), "past the limit"),
    ("attention", batch(branches=[Branch(1, [64])]), "outside the KV"),
    ("attention", batch(branches=[Branch(1, [])]), "needs a span and a slot"),
    ("convolve", dict(x=floats(4, 9)), "wrong width"),
    ("convolve", batch(state=2), "state's slot lies outside"),
    ("convolve", batch(state=-2), "negative"),
    ("convolve", batch(state=0), "only the last save"),
    ("convolve", batch(saves=[(2, -1)]), "negative"),
    ("convolve", batch(saves=[(3, 0)]), "within the chain"),
    ("convolve", batch(saves=[(2, 0), (1, 1)]), "in order"),
    ("convolve", batch(saves=[(2,)]), "a count and a slot"),
    ("linear_attention", dict(gates=floats(4, 4)), "wrong width"),
    ("linear_attention", batch(saves=[(2, 2)]), "state's slot lies outside"),
    ("linear_attention", batch(branches=[Branch(1, [3, 0])]), "scratch slot lies outside"),
    ("linear_attention", batch(branches=[Branch(1, [-1])]), "negative"),
]


def test_each_mistake_is_refused_for_its_own_reason(calls):
    for name, mistake, complaint in MISTAKES:
        function, good = calls[name]
        with pytest.raises((ValueError, TypeError), match=complaint):
            function(*(good | mistake).values())
            pytest.fail(f"{name} took {mistake}")


@pytest.mark.parametrize("name", ["copy_slots", "replay"])
def test_a_cache_is_not_changed_twice_in_one_call(calls, name):
    function, good = calls[name]
    with pytest.raises(ValueError, match="named twice"):
        function(*(good | {"caches": good["caches"][:1] * 2}).values())


def test_a_called_function_may_keep_its_arrays(calls):
    (function, good), kept, x = calls["call"], [], floats(4, 8)
    memory = weakref.ref(x)

    function(*(good | {"x": x, "function": lambda part, out: kept.append(part)}).values())
    del x
    gc.collect()

    assert memory() is not None and np.array_equal(kept.pop(), floats(4, 8)[:3])
    assert memory() is None


def spoiled(value, random):
    """Something near `value` that may well be wrong."""
    if random.random() < 0.1:
        return random.choice([None, -1, 1.5, "x", [], object()])
    match value:
        case int():
            edges = [-(2**31), -33, -1, 0, 1, 31, 32, 64, 2**26, INT_MAX, 2**32 + value, 2**64]
            return random.choice([value - 1, value + 1, 2 * value, *edges])
        case float():
            return random.choice([-1.0, 0.0, 1e-45, 3e38, np.inf, -np.inf, np.nan])
        case bytes():
            return random.randbytes(random.randrange(4))
        case dict():
            return {spoiled(key, random) or 0: spoiled(item, random) for key, item in value.items()}
        case list() if value:
            at = random.randrange(len(value))
            middle = random.choice([[], [value[at]] * 40, *[[spoiled(value[at], random)]] * 4])
            return [*value[:at], *middle, *value[at + 1 :]]
        case tuple() if value:
            return spoiled(list(value), random)
        case msgspec.Struct():
            name = random.choice(value.__struct_fields__)
            return changed(value, **{name: spoiled(getattr(value, name), random)})
        case np.ndarray():
            shape = [random.choice([n, n, n, 0, 1, n - 1, n + 1, 2 * n]) for n in value.shape]
            extreme = np.full_like(value, random.choice([0, 127]))
            others = [value.T, value[None], value[::-1], value.astype(float), misaligned(value)]
            return random.choice([*[np.resize(value, shape)] * 6, extreme, -value, *others])
    if members := getattr(type(value), "__members__", None):
        return random.choice([*members.values(), 6])
    return random.choice([0, 1, 40, INT_MAX])


def test_random_bad_arguments_do_no_harm(calls):
    random = Random(0)
    for name, (function, good) in calls.items():

        def outcome(function=function, good=good):
            results = [value for key, value in good.items() if key.startswith("out")]
            for result in results:
                result.fill(0)
            return function(*good.values()), [result.tobytes() for result in results]

        expected, refusals = outcome(), 0
        for _ in range(200):
            keys = random.sample(list(good), min(len(good), random.choice([1, 1, 2])))
            mistake = {key: spoiled(good[key], random) for key in keys}
            try:
                function(*(good | mistake).values())
            except (ValueError, TypeError, AttributeError):
                refusals += 1
            assert outcome() == expected, f"{name} was harmed by {mistake}"
        assert 0 < refusals < 200, f"the arguments of {name} must be of both kinds"
