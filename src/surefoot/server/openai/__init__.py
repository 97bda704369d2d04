"""OpenAI's routes, with the fields that vLLM and SGLang add to them."""
