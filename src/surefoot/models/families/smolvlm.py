"""The language model of SmolVLM and Idefics3: a Llama, stored under other names."""

from surefoot.models.families.llama import Llama


class SmolVlm(Llama):
    architectures = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    model_types = ("idefics3", "smolvlm")
    prefixes = ("model.text_model.",)
