"""Where a LoRA adapter's terms go: which rows and columns of which modules each matrix holds.

Modules are fused, cut and reordered as they are loaded, and an adapter's must be treated alike.
"""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.backends.ops import Matrix
from surefoot.backends.weights import LowRank
from surefoot.checkpoints.files import printable
from surefoot.checkpoints.peft_tensors import AdapterTensors
from surefoot.checkpoints.region import Region

logger = logging.getLogger(__name__)

# A checkpoint and transformers' model, whose names PEFT takes, nest and call some modules
# differently. Both are brought to one spelling.
_OUTER = re.compile(r"^((model|language_model|text_model|transformer|backbone|gpt_neox)\.)*")
_ENCODERS = re.compile("vision|visual|audio|multi_modal|connector")
_SYNONYMS = {
    "embed_out": "lm_head",
    "block_sparse_moe": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}


class _Site(NamedTuple):
    matrix: Matrix
    parts: Mapping[str, int]  # The outputs of each module, in the order in which they are stacked.
    region: Region  # Of that stack.
    transposed: bool


class Sites:
    def __init__(self) -> None:
        self.interleaved = False  # Whether stacked experts have gate and up outputs in turns.
        self._sites: list[_Site] = []
        self._shapes: dict[str, tuple[int, int]] = {}  # Of each module.
        self._aliases: dict[str, str] = {}
        self._splits: dict[str, dict[str, Tensor]] = {}
        self._unused: list[str] = []

    @property
    def matrices(self) -> list[Matrix]:
        return [site.matrix for site in self._sites]

    def add(
        self,
        matrix: Matrix,
        parts: Mapping[str, int],
        inputs: int,
        region: Region,
        transposed: bool = False,
    ) -> None:
        parts = {_key(name): outputs for name, outputs in parts.items()}
        self._shapes |= {name: (outputs, inputs) for name, outputs in parts.items()}
        self._sites.append(_Site(matrix, parts, region, transposed))

    def add_experts(
        self,
        matrices: Sequence[Matrix],
        name: str,
        parts: Sequence[str],
        shape: tuple[int, int, int],
        region: Region,
    ) -> None:
        """Experts that are stored as one tensor go by the names that they would have apart."""
        owner = re.sub(r"(\.experts)?\.\w+(\.weight)?$", "", name)
        if self.interleaved and len(parts) == 2:
            rows = torch.arange(shape[1])[region.rows]
            region = Region(rows // 2 + rows % 2 * (shape[1] // 2), region.columns)
        for expert, matrix in enumerate(matrices):
            modules = [f"{owner}.experts.{expert}.{part}" for part in parts]
            self.add(matrix, dict.fromkeys(modules, shape[1] // len(parts)), shape[2], region)

    def alias(self, name: str, stored: str) -> None:
        """transformers has this name for a module that the checkpoint calls `stored`."""
        self._aliases[_key(name)] = _key(stored)

    def split(self, module: str, parts: Mapping[str, Tensor]) -> None:
        """The checkpoint has taken this module apart. Each part is given with its rows of it."""
        self._splits[_key(module)] = {_key(part): rows for part, rows in parts.items()}

    def skip(self, *modules: str) -> None:
        """The model never runs these, or any module within them."""
        self._unused += [f"{_key(module)}." for module in modules]

    def terms(self, tensors: AdapterTensors) -> Iterator[tuple[Matrix, LowRank]]:
        """What an adapter adds to each matrix. All of it is checked before the first is given."""
        for module, (name, shape) in tensors.copies.items():
            if (own := self._shapes.get(self._find(module), shape)) != shape:
                problem = f"has shape {list(shape)}, but the model's has {list(own)}"
                raise tensors.error(name, problem)
            logger.warning(
                "The adapter's %s is taken to equal the model's own weight.", printable(name)
            )
        by_module = dict(pair for module in tensors for pair in self._read(tensors, module))
        for site in self._sites:
            if not by_module.keys().isdisjoint(site.parts):
                yield site.matrix, _fuse(site, by_module)

    def _find(self, module: str) -> str:
        return self._aliases.get(key := _key(module), key)

    def _read(self, tensors: AdapterTensors, module: str) -> Iterator[tuple[str, LowRank]]:
        key = self._find(module.replace(".base_layer", ""))
        if key in self._shapes:
            yield key, tensors.terms(module, *self._shapes[key])[0]
        elif parts := self._splits.get(key):
            _, inputs = self._shapes[next(iter(parts))]
            ((a, b),) = tensors.terms(module, sum(map(len, parts.values())), inputs)
            yield from ((part, LowRank(a, b[rows])) for part, rows in parts.items())
        elif f"{key}.0.down_proj" in self._shapes:
            yield from self._read_experts(tensors, module, key)
        elif _ENCODERS.search(key):
            if not tensors.is_zero(module):  # It stays zero in training on text alone.
                problem = "adapts an encoder of images or audio, which is not supported"
                raise tensors.error(tensors.name(module), problem)
        elif not f"{key}.".startswith(tuple(self._unused)):
            raise tensors.error(tensors.name(module), "names no linear layer of this model")

    def _read_experts(
        self, tensors: AdapterTensors, module: str, key: str
    ) -> Iterator[tuple[str, LowRank]]:
        """transformers stacks all experts, and their gates with their up projections."""
        count = 0
        while f"{key}.{count}.down_proj" in self._shapes:
            count += 1
        gated = f"{key}.0.gate_proj" in self._shapes
        parameter = tensors.parameter(module, ["gate_up_proj" if gated else "up_proj", "down_proj"])
        parts = ["gate_proj", "up_proj"] if parameter == "gate_up_proj" else [parameter]
        outputs, inputs = self._shapes[f"{key}.0.{parts[0]}"]
        terms = tensors.terms(module, len(parts) * outputs, inputs, count, parameter)
        for expert, (a, b) in enumerate(terms):
            own_rows = (
                b.unflatten(0, (outputs, -1)).unbind(1) if self.interleaved else b.split(outputs)
            )
            for part, own in zip(parts, own_rows, strict=True):
                yield f"{key}.{expert}.{part}", LowRank(a, own)


def _key(module: str) -> str:
    return ".".join(_SYNONYMS.get(word, word) for word in _OUTER.sub("", module).split("."))


def _fuse(site: _Site, by_module: Mapping[str, LowRank]) -> LowRank:
    """The modules' A are stacked, each once, and their B form a block diagonal."""
    factors = {id(term.a): term.a for name in site.parts if (term := by_module.get(name))}
    a = torch.cat(list(factors.values()))
    b = a.new_zeros(sum(site.parts.values()), len(a))
    for name, rows in zip(site.parts, b.split(list(site.parts.values())), strict=True):
        if term := by_module.get(name):
            blocks = rows.split([len(each) for each in factors.values()], dim=1)
            blocks[list(factors).index(id(term.a))].copy_(term.b)
    a, b = a[:, site.region.columns], b[site.region.rows]
    return LowRank(b.T, a.T) if site.transposed else LowRank(a, b)
