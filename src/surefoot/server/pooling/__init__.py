"""The routes of models that embed, classify or score, in the shapes of OpenAI, Cohere and vLLM."""
