"""How byte-level vocabularies split text into words. A GGUF file holds only a name for that."""

from typing import NamedTuple


class Pretokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Each splits the pieces that the one before has left.
    whole_words: bool = False  # A word that is a token is not built up by merges.
    adds_bos: bool = False  # Unless the file says otherwise.


_CONTRACTION = r"(?:'[sSdDmMtT]|'[lL][lL]|'[vV][eE]|'[rR][eE])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _like_gpt4(number: str, letters: str = r"\p{L}") -> tuple[str]:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}|{signs}|{_SPACES}",)


def _by_case(number: str, ending: str, but: str = "", after_signs: str = r"\r\n/") -> str:
    """A capital starts a word. As in llama.cpp, only ASCII letters have a case."""
    upper, lower = (rf"[\p{{L}}\p{{M}}&&[^{other}{but}]]" for other in ("a-z", "A-Z"))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


_KINDS = {
    "default": Pretokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": (
        Pretokenizer((_GPT2,))
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Pretokenizer(
        (_DIGIT, _GPT2)
    ),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": Pretokenizer(
        _like_gpt4(_THREE_DIGITS), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Pretokenizer(_like_gpt4(_THREE_DIGITS)),
    "glm4 glm5": Pretokenizer(_like_gpt4(_THREE_DIGITS), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open": Pretokenizer(
        _like_gpt4(_DIGIT)
    ),
    "qwen35": Pretokenizer(_like_gpt4(_DIGIT, r"\p{L}\p{M}")),
    "tekken pixtral": Pretokenizer((_by_case(_DIGIT, ""),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": Pretokenizer(
        (_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),)
    ),
    "kimi-k2": Pretokenizer(
        (r"\p{Han}+|" + _by_case(_THREE_DIGITS, f"{_CONTRACTION}?", r"\p{Han}", r"\r\n"),)
    ),
    "deepseek-coder": Pretokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPHS, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": Pretokenizer(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
    "falcon": Pretokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")),
}
PRETOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names.split()}
