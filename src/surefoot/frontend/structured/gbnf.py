"""Grammars in GBNF, the EBNF dialect of llama.cpp and XGrammar."""

import re

from surefoot.core.errors import InvalidRequest

_DEFINITION = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"?|\[(?:[^\]\\]|\\.)*\]?|#.*|[\w-]+')


def is_gbnf(text: str) -> bool:
    return _DEFINITION.search(text) is not None


def gbnf_to_lark(text: str) -> str:
    from llguidance import gbnf_to_lark as converter

    # The converter turns each rule without recursion into one lexeme, except for the root. Lexemes
    # are greedy, so `root ::= [a-z]+ "s"` could never end. Under a new root, it is one lexeme too.
    # "start" is the converter's name for the root.
    def rename(token: re.Match[str]) -> str:
        return f"{token[0]}-rule" if token[0] in ("root", "start") else token[0]

    if not re.search(r"^[ \t]*root[ \t]*::=", text, re.MULTILINE):
        raise InvalidRequest("The GBNF grammar has no rule named root.")
    try:
        return converter.gbnf_to_lark(_TOKEN.sub(rename, text) + "\nroot ::= root-rule\n")
    except RecursionError:
        raise InvalidRequest("The grammar is nested too deeply.") from None
    except Exception as error:  # The converter raises plain Exceptions.
        raise InvalidRequest(f"The grammar is not valid GBNF: {error}") from None
