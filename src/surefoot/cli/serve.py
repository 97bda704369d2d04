"""`surefoot serve`"""

from surefoot.cli.command import model_command, read_settings
from surefoot.options import table

COMMAND = model_command(
    "serve MODEL [options]",
    "Serve a model through the HTTP APIs of OpenAI, Anthropic and SGLang.",
    {"HTTP": table.HTTP, "Requests": table.REQUESTS},
)


def main(arguments: list[str]) -> int:
    settings = read_settings(COMMAND, arguments)

    from surefoot.server.run import serve  # Only now, so that a bad flag is refused at once.

    return serve(settings.engine, settings.server)
