"""Small chat templates, each as strict as the published ones of a family."""

from tests import tiny

_END = "{% if add_generation_prompt %}<assistant>{% endif %}"
_CALL = "<call {{ c.function.name }} {{ c.function.arguments | tojson }}>"

# As Gemma's: no system role, strict turns, and nothing about tools.
ALTERNATING = (
    """
{%- for m in messages %}
    {%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Take turns') }}
    {%- endif %}<{{ m.role }}>{{ m.content }}
{%- endfor %}"""
    + _END
)

# As Phi-3's: other roles, and calls, are dropped in silence.
SILENT = (
    """
{%- for m in messages if m.role in ('system', 'user', 'assistant') %}<{{ m.role }}>{{ m.content }}
{%- endfor %}"""
    + _END
)

# As Mistral's: turns alternate but for calls and results, ids have nine characters, no reply is
# empty, and the system message shows only before a last message of the user's.
SHORT_IDS = """
{%- set system = messages[0].content if messages[0].role == 'system' %}
{%- set turn = namespace(count=0) %}{{ tools | tojson if tools }}
{%- for m in messages[1 if messages[0].role == 'system' else 0:] %}
    {%- if m.tool_calls %}
        {%- for c in m.tool_calls %}
            {%- if c.id | length != 9 %}{{ raise_exception('Nine') }}{% endif -%}
            <call {{ c.id }} {{ c.function.arguments | tojson }}>
        {%- endfor %}
    {%- elif m.role == 'tool' %}
        {%- if m.tool_call_id | length != 9 %}{{ raise_exception('Nine') }}{% endif -%}
        <result {{ m.tool_call_id }} {{ m.content }}>
    {%- else %}
        {%- if m.role != ['user', 'assistant'][turn.count % 2] %}{{ raise_exception('Take turns') }}
        {%- elif m.role == 'assistant' and not m.content %}{{ raise_exception('Empty') }}{% endif %}
        {%- set turn.count = turn.count + 1 -%}
        <{{ m.role }}>{{ system if loop.last and m.role == 'user' }}{{ m.content }}
    {%- endif %}
{%- endfor %}"""

# As Llama 3.1's: one call in a message.
ONE_CALL = (
    """{{ tools | tojson if tools }}
{%- for m in messages %}<{{ m.role }}>{{ m.content }}
    {%- if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('One') }}{% endif %}
    {%- for c in m.tool_calls %}"""
    + _CALL
    + "{% endfor %}{% endfor %}"
    + _END
)

# As Qwen3-Coder's and later ones: arguments are walked, one system message leads, a user must
# speak, and a tool needs a description.
MAPPING = (
    """
{%- for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}
{%- if not messages | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('No query') }}
{%- endif %}
{%- for m in messages %}
    {%- if m.role not in ('user', 'assistant', 'tool') and (m.role, loop.index) != ('system', 1) %}
        {{- raise_exception('Unexpected role') }}
    {%- endif %}<{{ m.role }}>{{ m.content }}
    {%- for c in m.tool_calls %}{% for k, v in c.function.arguments | items %}<{{ k }}={{ v }}>
    {%- endfor %}{% endfor %}
{%- endfor %}"""
    + _END
)

# As Qwen3.5's: one system message leads, and thinking shows only after the user's last message.
RECENT_THINKING = (
    """{{ tools | tojson if tools }}
{%- for m in messages %}<{{ m.role }}>
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('Late') }}{% endif %}
    {%- if 'user' not in messages[loop.index:] | map(attribute='role') %}{{ m.reasoning }}
    {%- endif %}{{ m.content }}
    {%- for c in m.tool_calls %}"""
    + _CALL
    + "{% endfor %}{% endfor %}"
    + _END
)

# As DeepSeek's: only the last system message shows, at the top, and arguments are text.
HOISTING = (
    """
{%- set systems = messages | selectattr('role', 'eq', 'system') | list %}
{{- systems[-1].content if systems }}
{%- for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}
    {%- for c in m.tool_calls %}{{ c.type + ' ' + c.function.arguments }}{% endfor %}
{%- endfor %}"""
    + _END
)

# As Muse's: each system message lists the tools, and a default one leads if there is none.
DEFAULT_SYSTEM = (
    """{{ '<system>Help' ~ tools if 'system' not in messages | map(attribute='role') }}
{%- for m in messages %}<{{ m.role }}>{{ m.content }}{{ tools if m.role == 'system' }}
    {%- for c in m.tool_calls %}"""
    + _CALL
    + "{% endfor %}{% endfor %}"
    + _END
)

# As gpt-oss's: one system message, one call in a turn with thinking or text but not both, thinking
# only until the next answer, and no default but a string beside an enum.
CHANNELS = """<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}
{%- for t in tools or [] %} {{ t.function.name + ': ' + t.function.description }}
    {%- for p in (t.function.parameters.properties or {}).values() if p.enum and 'default' in p %}
        {{- ' default ' + p.default }}
    {%- endfor %}
{%- endfor %}{{ messages[0].content if messages[0].role == 'system' }}<|end|>
{%- for m in messages if m.role in ('user', 'assistant', 'tool') %}
    {%- if m.tool_calls %}
        {%- if m.content and m.thinking %}{{ raise_exception('Not both') }}{% endif %}
        {%- set replies = messages[messages.index(m):] | selectattr('role', 'eq', 'assistant') %}
        {%- if (m.content or m.thinking) and not replies | rejectattr('tool_calls') | list -%}
            <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
        {%- endif %}<|start|>assistant to=functions.{{ m.tool_calls[0].function.name -}}
        <|channel|>commentary json<|message|>{{ m.tool_calls[0].function.arguments | tojson -}}
        <|call|>
    {%- else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' -}}
        <|message|>{{ m.content }}<|end|>
    {%- endif %}
{%- endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""

ALL = {
    "alternating": ALTERNATING,
    "silent": SILENT,
    "short-ids": SHORT_IDS,
    "one-call": ONE_CALL,
    "mapping": MAPPING,
    "recent-thinking": RECENT_THINKING,
    "hoisting": HOISTING,
    "default-system": DEFAULT_SYSTEM,
    "channels": CHANNELS,
    "lenient": tiny.CHAT_TEMPLATE,
}
