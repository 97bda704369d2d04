"""SmolVLM-256M-Instruct against transformers, with its own template and processor."""

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from surefoot import LLM, SamplingParams
from tests.tiny_vision import asking

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.thorough
@pytest.mark.parametrize("edge", [512, 1024])
def test_smolvlm_agrees_with_transformers(edge):
    """At 1024, the picture is cut into two tiles and an overview."""
    picture = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(picture).ellipse((220, 50, 420, 250), "red")
    messages, size = [asking(picture, "What colour is the circle?")], {"longest_edge": edge}
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
    settings = {"dtype": "float32", "max_model_len": 512, "speculation": False}
    with LLM(NAME, mm_processor_kwargs={"size": size}, **settings) as llm:
        (output,) = llm.chat(messages, params, use_tqdm=False)
    (sample,) = output.outputs
    assert "red" in sample.text.lower()

    processor = transformers.AutoProcessor.from_pretrained(NAME)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], size=size, return_tensors="pt")
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    ids = torch.tensor([output.prompt_token_ids + sample.token_ids[:-1]])
    with torch.no_grad():
        logits = model(ids, pixel_values=inputs["pixel_values"]).logits[0, -len(sample.token_ids) :]
    best = logits.log_softmax(-1).max(-1)
    ours = [top[id].logprob for top, id in zip(sample.logprobs, sample.token_ids, strict=True)]
    assert sample.token_ids == best.indices.tolist()
    assert ours == pytest.approx(best.values.tolist(), abs=1e-3)
