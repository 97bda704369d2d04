"""Each family's twin against transformers: its processor's tokens, and its model's logprobs."""

import json

import pytest
import torch
import transformers

from surefoot import LLM, SamplingParams
from surefoot.models.encoders import loading
from tests import tiny, tiny_vision
from tests.models.helpers import copy, edit_json, edit_tensors
from tests.tiny_vision import IMAGE, asking, picture

PICTURES = [picture(0), picture(1, 30, 70)]
MESSAGES = [
    asking("What is in", PICTURES[0], " this one? "),
    {"role": "assistant", "content": "A goat."},
    asking(PICTURES[1], "And here?"),
]
SCORED = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0)


def processor_of(family, **settings):
    """transformers' own. Some insist on parts for video and sound, which need torchvision."""
    tokenizer, images = (
        tiny_vision.tokenizer(family),
        tiny_vision.image_processor(family, **settings),
    )
    tokenizer.image_token, tokenizer.boi_token, tokenizer.eoi_token = tiny_vision.TOKENS[:3]
    tokenizer.image_token_id, tokenizer.boi_token_id = IMAGE, tiny_vision.BOI
    if family == "smolvlm":
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    if family == "gemma3":
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)

    def process(text, images_, **options):
        inputs = dict(images(images_, return_tensors="pt"))
        if family.startswith("qwen"):
            texts = ["<image>" * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]]
        else:
            counts = inputs.pop("num_soft_tokens_per_image")
            texts = [f"<boi>{'<image>' * int(count)}<eoi>" for count in counts]
        pieces = text.split("<image>")
        whole = "".join(a + b for a, b in zip(pieces, [*texts, ""], strict=True))
        return inputs | {"input_ids": torch.tensor([tokenizer.encode(whole)])}

    return lambda text, images, **options: process(text, images)


def merged_patches(inputs):
    """What the unified model's processor, which needs torchvision, makes of Gemma 4's patches."""
    pixels, places = torch.zeros(2, 70, 12, 12, 3), torch.full((2, 70, 2), -1)
    for i, pairs in enumerate(
        zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True)
    ):
        columns = (int(pairs[1][:, 0].max()) + 1) // 3
        for patch, (x, y) in zip(pairs[0], pairs[1].tolist(), strict=True):
            if x >= 0:
                token, top, left = y // 3 * columns + x // 3, y % 3 * 4, x % 3 * 4
                pixels[i, token, top : top + 4, left : left + 4] = patch.view(4, 4, 3)
                places[i, token] = torch.tensor([x // 3, y // 3])
    return {"pixel_values": pixels.flatten(2), "image_position_ids": places}


def assert_agrees(output, family, **settings):
    text = tiny_vision.tokenizer(family).apply_chat_template(
        MESSAGES, tokenize=False, add_generation_prompt=True
    )
    inputs = dict(processor_of(family)(text=text, images=PICTURES, return_tensors="pt", **settings))
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()

    (sample,) = output.outputs
    ids = torch.tensor([output.prompt_token_ids + sample.token_ids])
    inputs = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image"))}
    is_image = (ids == IMAGE) & (torch.arange(ids.shape[1]) < len(output.prompt_token_ids))
    assert is_image.sum() == (ids == IMAGE).sum()
    if family != "smolvlm":
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = is_image.long()
    model = tiny.in_transformers(tiny_vision.shared(family))
    if family == "gemma4_unified":
        # Its `forward` lets an image's rows see each other in every layer, but `generate` does not.
        arguments = model.config, model.get_input_embeddings()(ids), None, None, None
        inputs["attention_mask"] = model.create_masks_for_generate(*arguments, is_image.long())
        inputs |= merged_patches(inputs)
    with torch.no_grad():
        logits = model(ids, **inputs).logits
    expected = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    scores = [*output.prompt_logprobs[1:], *sample.logprobs]
    ours = [score[id].logprob for score, id in zip(scores, ids[0, 1:].tolist(), strict=True)]
    assert (torch.tensor(ours) - expected).abs().max() < 1e-3


def answer(folder, **settings):
    with LLM(
        folder, **{"threads": 1, "max_total_tokens": 512, "speculation": False} | settings
    ) as llm:
        return llm.chat(MESSAGES, SCORED, use_tqdm=False)[0]


@pytest.mark.parametrize(
    "family",
    [
        f if f == "qwen3_vl" else pytest.param(f, marks=pytest.mark.slow)
        for f in tiny_vision.FAMILIES
    ],
)
def test_float32_matches_transformers(family):
    assert_agrees(answer(tiny_vision.shared(family), max_num_batched_tokens=23), family)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_reference_backend_matches_transformers(family):
    assert_agrees(answer(tiny_vision.shared(family), device="reference"), family)


@pytest.mark.slow
def test_gemma_3_can_add_crops_of_a_long_picture():
    settings = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    output = answer(tiny_vision.shared("gemma3"), mm_processor_kwargs=settings)
    assert output.prompt_token_ids.count(IMAGE) > 4 * 16
    assert_agrees(output, "gemma3", **settings)


@pytest.mark.slow
def test_qwen_s_experts_may_be_stored_transposed(tmp_path):
    """The twin's first matrix is square, so only the second one's shape tells."""
    source = tiny_vision.shared("qwen3_vl_moe")
    flip = lambda tensors: {n: t.mT if ".experts." in n else t for n, t in tensors.items()}  # noqa: E731
    flipped = edit_tensors(copy(source, tmp_path), flip)
    assert answer(flipped).prompt_logprobs == answer(source).prompt_logprobs


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("no settings", "has no preprocessor_config.json"),
        ("no tower", "image encoder could not be loaded"),
        ("odd settings", "image processor could not be loaded"),
        ({"language_model_only": True}, "--language-model-only"),
        ({"limit_mm_per_prompt": {"image": 0}}, "--limit-mm-per-prompt"),
    ],
)
def test_without_its_encoder_a_model_serves_text_and_says_why(tmp_path, fault, reason):
    folder = copy(tiny_vision.shared("qwen3_vl"), tmp_path)
    if fault == "no settings":
        (folder / "preprocessor_config.json").unlink()
    elif fault == "no tower":
        edit_tensors(
            folder, lambda tensors: {n: t for n, t in tensors.items() if "blocks.1" not in n}
        )
    elif fault == "odd settings":
        edit_json(folder / "preprocessor_config.json", image_mean=[1, 2])
    with LLM(
        folder, threads=1, speculation=False, **fault if isinstance(fault, dict) else {}
    ) as llm:
        assert len(llm.generate("Hello", SCORED, use_tqdm=False)[0].outputs[0].token_ids) == 6
        with pytest.raises(ValueError, match=f"takes only text: .*{reason}"):
            llm.chat(MESSAGES)


@pytest.mark.slow
def test_random_weights_include_the_encoder():
    output = answer(tiny_vision.shared("gemma4_e"), load_format="dummy", kv_cache_dtype="fp8")
    assert output.error is None and IMAGE in output.prompt_token_ids


def test_a_cpu_scales_qwen_s_images_down_unless_it_is_told_a_size(monkeypatch):
    folder = tiny_vision.shared("qwen3_vl")
    monkeypatch.setattr(loading, "CPU_PIXELS", 700)
    assert answer(folder).prompt_token_ids.count(IMAGE) < 22
    told = answer(folder, mm_processor_kwargs={"max_pixels": 2600})
    assert told.prompt_token_ids.count(IMAGE) > 60


def test_the_settings_may_lie_in_processor_config(tmp_path):
    folder = copy(source := tiny_vision.shared("qwen3_vl"), tmp_path)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert answer(folder).prompt_logprobs == answer(source).prompt_logprobs
    assert (
        answer(folder, mm_processor_kwargs={"max_pixels": 700}).prompt_token_ids.count(IMAGE) < 22
    )
    with pytest.raises(ValueError, match="has no setting 'max_pixel'"):
        answer(folder, mm_processor_kwargs={"max_pixel": 700})
