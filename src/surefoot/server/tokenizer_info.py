"""/tokenizer_info, from which clients such as lm-eval learn the special tokens and the template."""

from starlette.responses import Response

from surefoot.server.http.encoding import json_response
from surefoot.server.http.routes import Route
from surefoot.server.service import Service

_SETTINGS = (
    *("model_max_length", "add_bos_token", "add_eos_token", "add_prefix_space"),
    *("clean_up_tokenization_spaces", "padding_side", "truncation_side"),
)


async def tokenizer_info(service: Service) -> Response:
    """The tokenizer's settings, and the chat template in force."""
    tokenizer = service.engine.tokenizer
    settings = {name: getattr(tokenizer.hf, name, None) for name in _SETTINGS}
    settings |= tokenizer.hf.special_tokens_map
    settings |= {
        "tokenizer_class": type(tokenizer.hf).__name__,
        "added_tokens_decoder": {id: text for text, id in tokenizer.added_tokens.items()},
        "chat_template": tokenizer.chat_template,
    }
    return json_response({name: value for name, value in settings.items() if value is not None})


ROUTES = [Route(["GET"], ["/tokenizer_info"], tokenizer_info)]
