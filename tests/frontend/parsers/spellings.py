"""How each family's chat template writes calls."""

import json


def dump(value):
    return json.dumps(value, ensure_ascii=False)


def as_object(name, arguments, key="arguments", **more):
    return dump({"name": name, key: arguments, **more})


def as_xml(name, arguments):
    values = {k: dump(v) if isinstance(v, dict | list) else str(v) for k, v in arguments.items()}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def as_seed(name, arguments):
    body = "".join(f"<parameter={k}>{bare(v)}</parameter>\n" for k, v in arguments.items())
    return f"<seed:tool_call>\n<function={name}>\n{body}</function>\n</seed:tool_call>"


def bare(value):
    return value if isinstance(value, str) else dump(value)


def as_glm(calls, gap):
    def call(name, arguments):
        pairs = (
            f"<arg_key>{key}</arg_key>{gap}<arg_value>{bare(value)}</arg_value>"
            for key, value in arguments.items()
        )
        return gap.join([f"<tool_call>{name}", *pairs, "</tool_call>"])

    return gap.join(call(*each) for each in calls)


def as_minimax(calls, outer="minimax:tool_call", prefix=""):
    lines, invoke, tag = [f"<{outer}>"], f"{prefix}invoke", f"{prefix}parameter"
    for name, arguments in calls:
        pairs = (f'<{tag} name="{k}">{bare(v)}</{tag}>' for k, v in arguments.items())
        lines += [f'<{invoke} name="{name}">', *pairs, f"</{invoke}>"]
    return "\n".join([*lines, f"</{outer}>"])


def deepseek_marker(name):
    return f"<\uff5ctool▁{name.replace(' ', '▁')}\uff5c>"


def as_deepseek(calls, is_v3):
    separator = deepseek_marker("sep")

    def call(name, arguments):
        fenced = f"function{separator}{name}\n```json\n{dump(arguments)}\n```"
        body = fenced if is_v3 else f"{name}{separator}{dump(arguments)}"
        return deepseek_marker("call begin") + body + deepseek_marker("call end")

    joined = ("\n" if is_v3 else "").join(call(*each) for each in calls)
    return deepseek_marker("calls begin") + joined + deepseek_marker("calls end")


def as_python(calls):
    spelt = (f"{name}({', '.join(f'{k}={v!r}' for k, v in args.items())})" for name, args in calls)
    return f"[{', '.join(spelt)}]"


def as_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(as_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dump(value)


# For a list of calls, each of which is a name and its arguments.
SPELLINGS = {
    "hermes": lambda cs: "\n".join(f"<tool_call>\n{as_object(*c)}\n</tool_call>" for c in cs),
    "qwen3_coder": lambda cs: "\n".join(as_xml(*c) for c in cs),
    "seed_oss": lambda cs: "\n".join(as_seed(*c) for c in cs),
    "llama": lambda cs: "; ".join(as_object(*c, "parameters") for c in cs),
    "mistral": lambda cs: "".join(f"[TOOL_CALLS]{n}[ARGS]{dump(a)}" for n, a in cs),
    "mistral_list": lambda cs: f"[TOOL_CALLS][{', '.join(as_object(*c) for c in cs)}]",
    "pythonic": as_python,
    "lfm2": lambda cs: f"<|tool_call_start|>{as_python(cs)}<|tool_call_end|>",
    "nemotron_json": lambda cs: f"<TOOLCALL>[{', '.join(as_object(*c) for c in cs)}]</TOOLCALL>",
    "granite": lambda cs: f"<|tool_call|>[{', '.join(as_object(*c) for c in cs)}]",
    "glm45": lambda cs: as_glm(cs, "\n"),
    "glm47": lambda cs: as_glm(cs, ""),
    "minimax_m2": as_minimax,
    "deepseek_v3": lambda cs: as_deepseek(cs, True),
    "deepseek_v31": lambda cs: as_deepseek(cs, False),
    "gemma4": lambda cs: "".join(f"<|tool_call>call:{n}{as_gemma(a)}<tool_call|>" for n, a in cs),
    "unknown": lambda cs: "; ".join(as_object(*c) for c in cs),
}
# What a template must hold for each format to be chosen.
TEMPLATES = {
    "hermes": "within <tool_call></tool_call> tags",
    "qwen3_coder": "<tool_call>\\n<function=f>\\n<parameter=p>",
    "seed_oss": "<seed:tool_call>\\n<function=f>\\n<parameter=p>",
    "llama": """'Environment: ipython' '"parameters": '""",
    "mistral": "[TOOL_CALLS] [ARGS]",
    "mistral_list": "[TOOL_CALLS][",
    "pythonic": "ipython [func_name1(params_name1=params_value1), func_name2(params)]",
    "lfm2": "<|tool_call_start|>[",
    "nemotron_json": "<TOOLCALL>[",
    "granite": "respond with <|tool_call|> followed by a JSON list",
    "glm45": "<tool_call>f\n<arg_key>k</arg_key>\n<arg_value>",
    "glm47": "<tool_call>f<arg_key>k</arg_key><arg_value>",
    "minimax_m2": "<minimax:tool_call>",
    "deepseek_v3": f"tools {deepseek_marker('calls begin')} ```json",
    "deepseek_v31": f"tools {deepseek_marker('calls begin')}",
    "gemma4": "<|tool_call>call:",
    "unknown": "",
}
# Their strings have no escapes.
BARE = ("qwen3_coder", "seed_oss", "glm45", "glm47", "minimax_m2", "gemma4")
# In the others, a strict tool's arguments are spelt differently from those of any other.
JSON_FORMATS = SPELLINGS.keys() - {*BARE, "pythonic", "lfm2"}
