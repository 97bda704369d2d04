"""Weights for the checks that a backend runs at start."""

from typing import cast

import torch

from surefoot.backends.weights import TWO_LEVEL_GROUP_SIZES, Kind, Quantized


def random_two_level(kind: str, outputs: int, columns: int, super_size: int = 256) -> Quantized:
    """The same on every call. Its outputs are about as large as its inputs."""
    generator, size = torch.Generator().manual_seed(0), TWO_LEVEL_GROUP_SIZES[kind]

    def draw(low: int, high: int, width: int, dtype: torch.dtype) -> torch.Tensor:
        shape = outputs, -(-columns // width)
        return torch.randint(low, high, shape, generator=generator, dtype=dtype)

    levels, has_mins = {"q5_k": 32, "q6_k": 64}.get(kind, 16), kind in ("q4_k", "q5_k")
    unit = columns**-0.5 / (2**16 * (16 if kind == "iq4" else levels / 16))
    supers = [draw(50, 150, super_size, torch.int16) * unit * by for by in (1, levels / 2)]
    return Quantized(
        *(
            cast(Kind, kind),
            draw(0, levels, 1, torch.uint8),
            draw(-128, 128, size, torch.int8),
            size,
        ),
        super_size=super_size,
        super_scales=supers[0].half(),
        mins=draw(-128, 128, size, torch.int8) if has_mins else None,
        super_mins=supers[1].half() if has_mins else None,
    )
