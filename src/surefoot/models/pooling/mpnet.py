"""MPNet: RoBERTa without token types, and with a bias on attention by relative position."""

import math
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from surefoot.backends.ops import Attention
from surefoot.models.loader import Loader
from surefoot.models.model import Size
from surefoot.models.pooling.bert import Bert, RobertaConfig

_BUCKETS, _MAX_DISTANCE = 32, 128


class MpnetConfig(RobertaConfig, kw_only=True):
    vocab_size: Size = 30527
    relative_attention_num_buckets: Literal[32] = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        self.type_vocab_size, self.pad_token_id = 0, 1  # Whatever the config says.


class Mpnet(Bert):
    architectures = ("MPNetModel",)
    model_types = ("mpnet",)
    config_type = MpnetConfig

    prefix = "mpnet."
    qkv_names = ("attn.q", "attn.k", "attn.v")
    out_name = "attn.o"
    attention_norm_name = "LayerNorm"

    def load_attention(self, load: Loader, root: str, max_model_len: int) -> Attention:
        heads = self.config.num_attention_heads
        table = load.vector(f"{root}encoder.relative_attention_bias.weight", _BUCKETS, heads)
        own = list(load.shard.own_heads(heads, heads)[0])
        buckets = _buckets(torch.arange(-max_model_len, max_model_len + 1)).to(table.device)
        bias = table[buckets].T[own].contiguous()
        return replace(super().load_attention(load, root, max_model_len), position_bias=bias)


def _buckets(offsets: Tensor) -> Tensor:
    """T5's. Each direction has half of them: one for each short distance, and then wider ones."""
    distances, exact = offsets.abs(), _BUCKETS // 4
    share = torch.log(distances.clamp(min=exact) / exact) / math.log(_MAX_DISTANCE / exact)
    far = (exact + (share * exact).long()).clamp(max=2 * exact - 1)
    return torch.where(distances < exact, distances, far) + (offsets > 0) * 2 * exact
