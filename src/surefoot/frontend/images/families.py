"""How each family resizes a picture, and which tokens stand around it in a prompt.

transformers' image processors do the resizing, with Pillow. They are told not to normalize, so that
a pixel stays three bytes until it reaches the encoder.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from surefoot.core.images import PerChannel

Tiles = list[NDArray[Any]]  # Each is `[height, width, 3]`.


class Family(ABC):
    model_types: ClassVar[tuple[str, ...]]
    processor_name: ClassVar[str]

    token: str  # Its embedding is replaced by a part of the image.
    placeholder: str  # Stands for a whole picture, in what the chat template writes.
    around: tuple[str, str] = ("", "")  # What the template writes before and after that.

    def __init__(self, settings: dict[str, Any]) -> None:
        import transformers

        processor = getattr(transformers, self.processor_name).from_dict(settings)
        self.processor = processor
        mean, std = (
            (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        )
        factor = processor.rescale_factor if processor.do_rescale else 1
        self.scale = _per_channel(factor / np.array(std))
        self.offset = _per_channel(-np.array(mean) / np.array(std))

    @abstractmethod
    def read_tokens(self, config: Mapping[str, Any], spell: Callable[[int], str]) -> None:
        """Sets the attributes above from config.json. `spell` gives a token's text."""

    @abstractmethod
    def cut(self, picture: Any) -> tuple[str, Tiles]:
        """The text that replaces the placeholder, with one `token` for each tile, and the tiles."""

    def resized(self, picture: Any, **options: Any) -> Any:
        return self.processor(images=[picture], do_rescale=False, do_normalize=False, **options)


class SmolVlm(Family):
    """A grid of tiles, and then the whole picture as one more."""

    model_types = ("idefics3", "smolvlm")
    processor_name = "Idefics3ImageProcessorPil"

    def read_tokens(self, config: Mapping[str, Any], spell: Callable[[int], str]) -> None:
        self.token = self.placeholder = spell(config.get("image_token_id", 128257))

    def cut(self, picture: Any) -> tuple[str, Tiles]:
        result = self.resized(picture, do_pad=False, return_row_col_info=True)
        [[rows]], [[columns]], edge = result["rows"], result["cols"], "<fake_token_around_image>"
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{i + 1}>{self.token}" for i in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join(lines) + "\n" * bool(lines) + f"{edge}<global-img>{self.token}{edge}"
        return text, _channels_last(result["pixel_values"][0])


class Qwen(Family):
    model_types = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    processor_name = "Qwen2VLImageProcessorPil"

    def read_tokens(self, config: Mapping[str, Any], spell: Callable[[int], str]) -> None:
        self.token = self.placeholder = spell(config["image_token_id"])
        self.around = spell(config["vision_start_token_id"]), spell(config["vision_end_token_id"])

    def cut(self, picture: Any) -> tuple[str, Tiles]:
        # With one patch to a token, the size is the same, and the patches are in plain order.
        side = self.processor.patch_size * self.processor.merge_size
        result = self.resized(picture, patch_size=side, merge_size=1, temporal_patch_size=1)
        [(_, rows, columns)] = result["image_grid_thw"]
        patches = result["pixel_values"].astype(np.uint8).reshape(rows, columns, 3, side, side)
        return self.token, [_joined(np.moveaxis(patches, 2, -1))]


class Gemma3(Family):
    """One square, and with `do_pan_and_scan` some crops of a long picture."""

    model_types = ("gemma3",)
    processor_name = "Gemma3ImageProcessorPil"

    def __init__(self, settings: dict[str, Any]) -> None:
        crops = {"min_crop_size": 256, "max_num_crops": 4, "min_ratio_to_activate": 1.2}
        super().__init__({f"pan_and_scan_{key}": value for key, value in crops.items()} | settings)

    def read_tokens(self, config: Mapping[str, Any], spell: Callable[[int], str]) -> None:
        self.token = spell(config.get("image_token_index", 262144))
        self.placeholder = spell(config.get("boi_token_index", 255999))
        closing = spell(config.get("eoi_token_index", 256000))
        self._text = f"\n\n{self.placeholder}{self.token}{closing}\n\n"

    def cut(self, picture: Any) -> tuple[str, Tiles]:
        tiles, text = _channels_last(self.resized(picture)["pixel_values"]), self._text
        if crops := " ".join([text] * (len(tiles) - 1)):  # The words that the model was trained on.
            text = f"Here is the original image {text} and here are some crops to help you see "
            text += f"better {crops}"
        return text, tiles


class Gemma4(Family):
    model_types = ("gemma4", "gemma4_unified")  # The two resize alike.
    processor_name = "Gemma4ImageProcessorPil"

    def read_tokens(self, config: Mapping[str, Any], spell: Callable[[int], str]) -> None:
        self.token = self.placeholder = spell(config["image_token_id"])
        self._text = spell(config["boi_token_id"]) + self.token + spell(config["eoi_token_id"])

    def cut(self, picture: Any) -> tuple[str, Tiles]:
        result, side = self.resized(picture), self.processor.patch_size
        columns, rows = np.asarray(result["image_position_ids"][0]).max(axis=0) + 1
        patches = np.asarray(result["pixel_values"][0][: rows * columns])
        return self._text, [_joined(patches.reshape(rows, columns, side, side, 3))]


FAMILIES = {kind: each for each in (SmolVlm, Qwen, Gemma3, Gemma4) for kind in each.model_types}


def _per_channel(values: Any) -> PerChannel:
    red, green, blue = np.broadcast_to(values, 3).astype(float).tolist()
    return red, green, blue


def _channels_last(tiles: Any) -> Tiles:
    return [np.moveaxis(np.asarray(tile), 0, -1) for tile in tiles]


def _joined(patches: NDArray[Any]) -> NDArray[Any]:
    """From `[rows, columns, side, side, 3]`."""
    rows, columns, side, *_ = patches.shape
    return patches.swapaxes(1, 2).reshape(rows * side, columns * side, 3)
