"""Initializes a head by linear regression, which saves most of the steps of a short run.

After `fc`, a row's state has three parts: a short random projection ("code") of its token, a code
of the previous token, and an estimate of the target's final hidden state. Most attention heads
attend to their own row, and so apply the best linear prediction of the next row's state. The others
are induction heads: they find earlier occurrences of the last two tokens, and raise the logit of
the token that followed.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from surefoot.training.data.packing import PackedRows
from surefoot.training.eagle3.network import Network, rms_normalize

_SKIP = 0.5  # The share of a state that the residual connection passes on.
# The same for the codes, which the next row does not need. It cannot be zero, since it is exported
# as the weight of the norm through which attention reads the state.
_CODE_SKIP = 1 / 16
_SELF_SCORE = 16.0  # The attention score of a row with itself.
_TOKEN_SCORE = 9.0  # An induction head's score for an earlier occurrence of the token.
_PAIR_SCORE = 6.0  # Added to that if the previous token matches too.
COPY_LOGIT = 16.0  # Added to the logit of the token that followed that occurrence.
_FREQUENCY_ROWS = 2048  # Rows whose distributions estimate the tokens' frequencies.


@torch.no_grad()
def initialize(network: Network, rows: PackedRows) -> None:
    network.template_length.fill_(_template_length(rows))
    # The first rows, and a few others, are attention sinks whose states dwarf the rest.
    sizes = rows.taps.norm(dim=-1)
    usual = (sizes < 8 * sizes.median(0).values).all(1)
    at = (network.informative(rows) & usual & usual.roll(-1)).nonzero()[:, 0]
    _choose_vocabulary(network, rows.tokens[at + 1], rows.finals[at])
    _whiten(network, rows, at)

    hidden, size = len(network.skip), network.head_dim
    code_size, previous_size = size // 2, size // 4
    code_dims = code_size + previous_size
    encoder = torch.linalg.qr(torch.randn_like(network.guess))[0][:, :code_size]
    tokens, taps = network.whitened_tokens(rows.tokens), network.whitened_taps(rows.taps)
    coded = tokens @ encoder
    finals = rows.finals[at] @ network.final_whitener[:, : hidden - code_dims]
    wanted = torch.cat([coded[at], coded[at - 1, :previous_size], finals], dim=1)
    network.fc.copy_(_regress(taps[at], wanted))
    network.skip.fill_(_SKIP)[:code_dims] = _CODE_SKIP

    induction_dims = min(max(network.heads // 3, 1), 4) * size
    states = rms_normalize(linear(taps, network.fc))
    inputs = torch.cat([tokens[at + 1], states[at]], dim=1)
    carried = states[at] * network.skip
    _build_self_heads(network, slice(induction_dims, None), inputs, states[at + 1] - carried)
    guessed = carried + linear(linear(inputs, network.value), network.out)
    scale = guessed.square().mean().sqrt()
    network.guess[: hidden - code_dims, code_dims:].fill_diagonal_(float(scale))
    _build_induction_heads(network, induction_dims, encoder, previous_size)

    for weight in (network.gate, network.up):
        weight.normal_(std=hidden**-0.5)


def _template_length(rows: PackedRows) -> int:
    """The number of leading tokens that all prompts share."""
    shortest = min(rows.lengths)
    openings = torch.stack([tokens[:shortest] for tokens in rows.tokens.split(rows.lengths)])
    shared = (openings == openings[0]).all(0) & ~rows.answered[:shortest]
    return int(shared.cumprod(0).sum())


def _choose_vocabulary(network: Network, tokens: Tensor, finals: Tensor) -> None:
    """Keep the likeliest tokens. The target's probabilities rank those that no sample contains."""
    some = finals[torch.randperm(len(finals))[:_FREQUENCY_ROWS]]
    logits = (network.target_logits(part, slice(None)) for part in some.split(128))
    expected = sum(part.softmax(-1).sum(0) for part in logits)
    seen = torch.bincount(tokens, minlength=len(network.output))
    network.frequencies.copy_((expected / len(some) + seen / len(tokens)) / 2 + 1e-12)
    network.vocabulary.copy_(network.frequencies.topk(len(network.vocabulary)).indices.sort()[0])


def _whiten(network: Network, rows: PackedRows, at: Tensor) -> None:
    for tap, whitener in enumerate(network.tap_whiteners):
        whitener.copy_(_whitener(rows.taps[at, tap]))
    network.token_whitener.copy_(
        _whitener(rms_normalize(network.embedding[_typical_tokens(network)]))
    )

    whitener = _whitener(rows.finals[at])
    # Softmax ignores what all logits share.
    mean = network.frequencies @ network.output
    readout = (network.output - mean) @ (network.logit_scale * torch.linalg.inv(whitener).T)
    # The directions that move the logits least come last, and make room for the codes.
    order = _principal_axes(readout[_typical_tokens(network)])
    network.final_whitener.copy_(whitener @ order)
    network.readout.copy_(readout @ order)


def _build_self_heads(network: Network, part: slice, inputs: Tensor, wanted: Tensor) -> None:
    """Heads that map `inputs` to `wanted`. With query equal to key, a row attends to itself."""
    width = len(network.value[part])
    best = _regress(inputs, wanted)
    axes = _principal_axes(linear(inputs, best))[:, :width]
    _factor(network, part, axes, axes.T @ best)
    network.query[part].normal_(std=(_SELF_SCORE / network.head_dim**0.5 / inputs.shape[1]) ** 0.5)
    network.key[part] = network.query[part]


def _build_induction_heads(
    network: Network, width: int, encoder: Tensor, previous_size: int
) -> None:
    hidden, code_size = encoder.shape
    size = network.head_dim
    # The dimensions that rope rotates least, slowest first. They match at any distance.
    slow = torch.arange(size).view(2, -1)[:, size // 8 :].T.flatten().flip(0)
    query, key = network.query.new_zeros(2, size, 2 * hidden)
    features = torch.eye(2 * hidden, device=encoder.device)[hidden:]
    token = (_TOKEN_SCORE * size**0.5 / code_size) ** 0.5
    pair = (_PAIR_SCORE * size**0.5 / previous_size) ** 0.5
    query[slow[:code_size], :hidden] = token * encoder.T
    key[slow[:code_size]] = token * features[:code_size]
    query[slow[code_size:]] = pair * features[:previous_size]
    key[slow[code_size:]] = pair * features[code_size : code_size + previous_size]
    network.query[:width] = query.repeat(width // size, 1)
    network.key[:width] = key.repeat(width // size, 1)

    # Find the change of state that raises one token's logit and disturbs the others least.
    typical = _typical_tokens(network)
    tokens, effects = network.whitened_tokens(typical), network.readout[typical] @ network.guess
    whitener = _whitener(effects)
    axes = _principal_axes(effects @ whitener)[:, :width]
    values = _regress(tokens, effects @ whitener @ axes)
    out = whitener @ axes
    gain = (linear(linear(tokens, values), out) * effects).sum(1).mean()
    out *= COPY_LOGIT / gain
    _factor(network, slice(width), out, torch.cat([values, torch.zeros_like(values)], dim=1))


def _factor(network: Network, part: slice, out: Tensor, value: Tensor) -> None:
    """Let some heads apply `out @ value`, with values of a size that suits the learning rate."""
    sizes = value.norm(dim=1).clamp(min=1e-6)
    network.value[part] = value / sizes[:, None]
    network.out[:, part] = out * sizes


def _typical_tokens(network: Network) -> Tensor:
    """Tokens drawn by the square root of their frequency, so that rare ones are represented."""
    count = 16 * len(network.skip)
    return torch.multinomial(network.frequencies.sqrt(), count, replacement=True)


def _whitener(x: Tensor, damping: float = 0.05) -> Tensor:
    """A matrix that gives `x` uncorrelated columns of about unit size."""
    sizes = x.square().mean(0).sqrt()
    # In a narrow model most columns may be zero, and would make the floor zero too.
    usual = float(sizes[sizes > 0].median()) if sizes.any() else 1.0
    sizes = sizes.clamp(min=0.1 * usual)
    variances, axes = torch.linalg.eigh(_moments(x / sizes))
    variances = variances.clamp(min=0)
    gains = (variances + damping * variances.median() + 1e-3).rsqrt()
    gains /= (variances * gains**2).mean().sqrt()
    whitener: Tensor = (axes * gains) @ axes.T / sizes[:, None]
    return whitener


def _principal_axes(x: Tensor) -> Tensor:
    axes: Tensor = torch.linalg.eigh(_moments(x))[1].flip(1)
    return axes


def _regress(x: Tensor, y: Tensor) -> Tensor:
    """The weight for which `linear(x, weight)` is nearest to `y`, by ridge regression."""
    moments = _moments(x)
    moments.diagonal().add_(0.01 + x.shape[1] / len(x))
    weight: Tensor = torch.linalg.solve(moments, x.T @ y / len(x)).T
    return weight


def _moments(x: Tensor) -> Tensor:
    return x.T @ x / len(x)
