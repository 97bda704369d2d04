"""`surefoot serve`"""

from surefoot.cli.settings import read_settings
from surefoot.options import help

HELP = f"""\
usage: surefoot serve MODEL [options]

Serve a model through the HTTP APIs of OpenAI, Anthropic and SGLang.
{help.HTTP}{help.REPLIES}{help.ENGINE}{help.GENERAL}"""


def main(arguments: list[str]) -> int:
    if help.is_asked_for(arguments):
        print(HELP)
        return 0
    settings = read_settings(arguments)

    from surefoot.server.run import serve  # Only now, so that a bad flag is refused at once.

    return serve(settings.engine, settings.server)
