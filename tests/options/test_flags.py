import json
import os
import random
import re
import shlex
import subprocess
import sys
from contextlib import suppress

import msgspec
import pytest

from scripts import option_docs
from surefoot.cli import serve
from surefoot.cli.command import read_settings
from surefoot.cli.main import COMMANDS, main
from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError
from surefoot.options.args import engine_config
from surefoot.options.option import as_flag, ungrouped
from surefoot.options.unsupported import MISSING, NO_EFFECT
from surefoot.server.config import SECRET_FIELDS, ServerConfig


def read(line):
    return read_settings(serve.COMMAND, shlex.split(line))


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("m", {}),
        ("--model m", {}),
        ("--model-path=m", {}),
        ("--enforce-eager m", {"enforce_eager": True}),
        ("m --disable-cuda-graph", {"enforce_eager": True}),
        ("m --enforce_eager=false", {}),
        ("m --hf-token --enforce-eager", {"enforce_eager": True}),
        ("-- m", {}),
        ("""m -sc.revision '"1.10"' -sc.model null""", {"speculative_revision": "1.10"}),
        ("m -qint8 -O3 -O=2 -O 1 -O.mode=3 -cc.a.b+ x,y", {"quantization": "int8"}),
        ("m --disable-radix-cache --enable-prefix-caching", {}),
        ("m --no-enable-prefix-caching --no-disable-radix-cache", {"enable_prefix_caching": False}),
        ("m --async-scheduling", {"steps_in_flight": 2}),
        ("m --no-async-scheduling", {"steps_in_flight": 1}),
        ("m --disable-overlap-schedule", {"steps_in_flight": 1}),
        (
            "m --hf-overrides.a 1 --rope-scaling.factor 4 --rope-theta 1e6",
            {"hf_overrides": {"a": 1, "rope_scaling": {"factor": 4}, "rope_theta": 1e6}},
        ),
        ("m --worker-use-ray", {"distributed_executor_backend": "ray"}),
        (
            "m --tp 2 -sc.draft_tensor_parallel_size 2",
            {"tensor_parallel_size": 2, "speculative_draft_tensor_parallel_size": 2},
        ),
        ("m --max_model_len 32k", {"max_model_len": 32000}),
        ("m --context-length=32K", {"max_model_len": 32768}),
        ("m --max-model-len -1", {}),
        ("m --max-num-seqs 4 --max-running 8", {"max_num_seqs": 8}),
        ("m --no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("m --disable-radix", {"enable_prefix_caching": False}),
        ("m --no-speculation --no-lookup", {"speculation": False, "lookup": False}),
        ("m --dtype half -q int4 -tp 1 --tp=1", {"dtype": "float16", "quantization": "int4"}),
        ("m --enable-chunked-prefill False", {}),
        ("m --kv-cache-memory-bytes 8G", {"kv_cache_memory_bytes": 8 * 2**30}),
        ("m --num-gpu-blocks-override 10", {"max_total_tokens": 320}),
        ("m --block-size 16 --num-gpu-blocks-override 10", {"max_total_tokens": 160}),
        ("m --max-total-tokens 64 --num-gpu-blocks-override 10", {"max_total_tokens": 64}),
        ("m --speculative-model [ngram]", {"mtp": False, "self_draft": False}),
        ("m --speculative-config.method ngram", {"mtp": False, "self_draft": False}),
        ("m --speculative-config.method ngram --mtp", {"mtp": True, "self_draft": False}),
        (
            "m --speculative-model m --speculative-quantization int4",
            {"self_draft": True, "speculative_quantization": "int4"},
        ),
        (
            "m --speculative-model m --speculative-quantization int4 --no-self-draft",
            {"self_draft": False, "speculative_quantization": "int4", "speculative_model": "m"},
        ),
        (
            """m -sc '{"model": "d", "revision": "v1"}' -sc.num_speculative_tokens=3""",
            {"speculative_model": "d", "speculative_revision": "v1", "num_speculative_tokens": 3},
        ),
        (
            "m --override-generation-config.temperature 0.5",
            {"override_generation_config": {"temperature": 0.5}},
        ),
        (
            "--model m --max-model-len 24000 --tensor-parallel-size 8 --swap-space 20"
            " --gpu-memory-utilization 0.9 --max-num-seqs 1 --speculative_model d"
            " --num-speculative-tokens 4 --speculative-max-model-len 24000 --use-v2-block-manager",
            {
                "max_model_len": 24000,
                "tensor_parallel_size": 8,
                "gpu_memory_utilization": 0.9,
                "max_num_seqs": 1,
                "speculative_model": "d",
                "num_speculative_tokens": 4,
                "speculative_max_model_len": 24000,
            },
        ),
        (
            "--model m --speculative-algo EAGLE --speculative-draft d --mem-fraction 0.7"
            " --speculative-num-steps 5 --speculative-eagle-topk 8"
            " --speculative-num-draft-tokens 64",
            {
                "speculative_model": "d",
                "gpu_memory_utilization": 0.7,
                "num_speculative_tokens": 5,
                "speculative_eagle_topk": 8,
                "speculative_num_draft_tokens": 64,
            },
        ),
    ],
)
def test_spellings_of_the_engines_options(line, fields):
    assert read(line).engine == EngineConfig(model="m", **fields)


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("--host 0.0.0.0 --port 30000", {"host": "0.0.0.0", "port": 30000}),
        ("--served-model a b_c --port 0", {"served_model_names": ("a", "b_c"), "port": 0}),
        ("--api_key=-a_b=", {"api_keys": ("-a_b=",)}),
        ("""--allowed-origins '["*"]'""", {"allowed_origins": ("*",)}),
        ("--tool-call a --reasoning b", {"tool_call_parser": "a", "reasoning_parser": "b"}),
        ("--disable-uvicorn-access-log", {"access_log": False}),
        ("--shutdown-timeout 0.5", {"shutdown_timeout": 0.5}),
        ("--max-body-bytes 1M", {"max_body_bytes": 2**20}),
    ],
)
def test_spellings_of_the_servers_options(line, fields):
    assert read(f"m {line}").server == ServerConfig(**fields)


def test_the_key_comes_from_the_flag_or_else_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert read("m").server.api_keys == ("theirs",)
    monkeypatch.setenv("SUREFOOT_API_KEY", "ours")
    assert read("m").server.api_keys == ("ours",)
    assert read("m --api-key flag").server.api_keys == ("flag",)


def test_the_stages_depths_come_from_a_flag_or_else_the_environment(monkeypatch):
    def depths(flags):
        return read(f"m {flags}").engine.pipeline_layer_partition

    monkeypatch.delenv("VLLM_PP_LAYER_PARTITION", raising=False)
    monkeypatch.setenv("SGLANG_PP_LAYER_PARTITION", "1,3")
    assert (depths("-pp 2"), depths("")) == ("1,3", None)
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "2,2")
    assert depths("-pp 2") == "2,2"
    assert depths("-pp 2 --pipeline-layer-partition 3,1") == "3,1"
    with pytest.raises(ConfigError, match="needs a --pipeline-parallel-size above 1"):
        depths("--pipeline-layer-partition 3,1")


def test_the_pools_size_comes_from_a_flag_or_else_the_environment(monkeypatch):
    def size(space, flags=""):
        monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", space)
        return read(f"m {flags}").engine.kv_cache_memory_bytes

    assert (size("40"), size("0.5"), size("0"), size("")) == (40 * 2**30, 2**29, None, None)
    assert size("40", "--kv-cache-memory-bytes 1M") == 2**20
    assert size("40", "--max-total-tokens 64") is None
    with pytest.raises(ConfigError, match="number of GiB, not '40GB'"):
        size("40GB")


def test_each_meaningless_option_gets_one_line(caplog, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert read("m --swap-space 4 -q awq --enable-metrics --port 1").engine.quantization is None
    named = [message.partition(" has no effect: ")[0] for message in caplog.messages]
    assert named == [
        "--swap-space",
        "-q awq",
        "--enable-metrics",
        "VLLM_BATCH_INVARIANT",
    ]


@pytest.mark.parametrize(
    "flags",
    [
        *(f"-q {name}" for name in ("modelopt_mixed", "modelopt_mxfp8", "mxfp8", "gpt_oss_mxfp4")),
        *(f"-q {name}" for name in ("auto_gptq", "w8a8_int8", "w8a8_fp8", "petit_nvfp4")),
        "--calculate-kv-scales",
        "--quantization-param-path scales.json",
        "--kv-sharing-fast-prefill",
        "--disable-hybrid-swa-memory",
        "--mamba-cache-dtype float32",
        "--mamba-full-memory-ratio 0.9",
    ],
)
def test_the_flags_that_go_with_a_format_or_a_family_change_nothing(flags, caplog):
    assert read(f"m {flags}").engine == read("m").engine
    assert "has no effect" in caplog.text


def test_a_command_names_the_servers_options_that_it_does_not_use(caplog):
    assert main(shlex.split("run-batch m --port 1 --served-model-name a")) == 2
    assert caplog.messages == ["--port has no effect: this command does not use it."]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("serve", "No model"),
        ("sevre m", "Did you mean serve?"),
        (
            "serve m --max-modle-len 5",
            "Unknown flag --max-modle-len. Did you mean --max-model-len?",
        ),
        ("serve m --max-num 5", "--max-num-batched-tokens, --max-num-queued-reqs, --max-num-seqs"),
        ("serve m --port", "--port needs a value"),
        ("serve m --port 70000", "--port must be from 0 to 65535"),
        ("serve m --port.x 1", "no dotted keys"),
        ("serve m --max-num-seqs many", "--max-num-seqs must be an integer"),
        ("serve m --enforce-eager=maybe", "true or false"),
        ("serve m --api-key ''", "none of them empty"),
        ("serve m other", "Unexpected argument 'other'"),
        ("serve m --model other", "--model is given too"),
        ("serve m -sc '{model: d}'", "must be a JSON object"),
        ("serve m -sc.modle d", "Did you mean 'model'?"),
        ("serve m --num-gpu-blocks-override 0", "must be from 1"),
        ("serve m -q bitsandbytes", "one of int8, int4"),
        ("serve m --nnodes 2", "joining machines without Ray"),
        ("serve m --lora-modules m=b", "the model's own name"),
        ("serve m --log-level loud", "--log-level must be"),
        ("serve m '--bad\nflag\x1b'", "--bad flag\\x1b"),
        ("run-batch m -i in.jsonl", "-o RESULTS.jsonl"),
        ("serve m --host ''", "--host must be text that is not empty"),
        ("serve m --ssl-cert-reqs 3", "from 0 to 2"),
        ("bench --streams 2", "needs a SERVER"),
        ("chat m --max-tokens 0", "--max-tokens must be"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(line, problem, capsys):
    assert main(shlex.split(line)) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert problem in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_is_read_like_flags_and_loses_to_them(tmp_path, encoding):
    text = """\
# A comment.
model-path: unused
max_model_len: 2K
max-running-requests: 4
enforce-eager: yes
enable-prefix-caching: false
revision: 1.10
tokenizer: null
api-key: 0123
served-model-name: [no, é]
speculative-config:
  model: d
default-chat-template-kwargs: {enable_thinking: false}
"""
    (path := tmp_path / "config.yaml").write_text(text, encoding, newline="\r\n")
    engine, server, _ = read(f"m --max-num-seqs 8 --config {path}")
    assert engine == EngineConfig(
        model="m",
        max_model_len=2048,
        max_num_seqs=8,
        enforce_eager=True,
        enable_prefix_caching=False,
        revision="1.10",
        speculative_model="d",
    )
    assert server == ServerConfig(
        api_keys=("0123",),
        served_model_names=("no", "é"),
        default_chat_template_kwargs={"enable_thinking": False},
    )


def test_a_dotted_key_keeps_the_config_files_other_keys(tmp_path):
    (path := tmp_path / "config.yaml").write_text("speculative-config: {model: d, revision: a}")
    engine = read(f"m --config {path} -sc.revision b").engine
    assert (engine.speculative_model, engine.speculative_revision) == ("d", "b")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("port: 1\nprot: 2", "line 2: Unknown flag --prot. Did you mean --port?"),
        ("tp: 1\ntp-size: 2", "line 2: tp-size is set twice"),
        ("port: 1\nport: 2", "line 2: port is set twice"),
        ("port: 1\n\tapi-key: secret", "line 2, is not valid YAML"),
        ("api-key: {secret: 1}", "--api-key must be"),
        ("api-key:", "api-key has no value"),
        ("speculative-config:\n  model:", "line 2: model has no value"),
        ("speculative-config:\n  model: a\n  model: b", "line 3: model is set twice"),
        ("hf-overrides: {a: [{b: 1, b: 2}]}", "line 1: b is set twice"),
        ("hf-overrides: &a {b: *a}", "not valid YAML"),
        ("hf-token: [secret]", "--hf-token must be text."),
        ("--port 1", "must hold lines such as"),
        ("port: [1, 2]", "--port must be"),
        ("config: other.yaml", "cannot name another"),
        ("host: !!python/object/apply:os.getcwd {}", "not valid YAML"),
    ],
)
def test_a_bad_config_file_is_refused_without_showing_a_key(tmp_path, text, problem):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=re.escape(problem)) as refusal:
        read(f"m --config {path}")
    assert "secret" not in str(refusal.value)


def test_nested_yaml_is_read_as_its_top_level_is(tmp_path, caplog):
    (path := tmp_path / "config.yaml").write_text("""\
speculative-config: {model: no, revision: 1.10, num_speculative_tokens: 010}
override-generation-config: &sampling {temperature: 0.50, top_k: 20}
hf-overrides: {<<: *sampling, top_k: 1, eps: 1e-5, labels: {0: null}}
default-chat-template-kwargs:
  language: no
  versions: [1.10, 1.5, 0123, 12:30, "7"]
  date: 2025-01-31
  enable_thinking: False
""")
    engine, server, _ = read(f"m --config {path}")
    assert (engine.speculative_model, engine.speculative_revision) == ("no", "1.10")
    assert engine.num_speculative_tokens == 10
    assert engine.override_generation_config == {"temperature": 0.5, "top_k": 20}
    labels = {"0": None}
    assert engine.hf_overrides == {"temperature": 0.5, "top_k": 1, "eps": 1e-5, "labels": labels}
    assert server.default_chat_template_kwargs == {
        "language": "no",
        "versions": ["1.10", 1.5, "0123", "12:30", "7"],
        "date": "2025-01-31",
        "enable_thinking": False,
    }
    (notice,) = caplog.messages
    assert "kwargs.language is the text 'no'" in notice
    msgspec.json.encode([engine, server])  # It refuses subclasses of str.


@pytest.mark.parametrize("revision", ["1.10", "123", "1e5", "true"])
def test_a_dotted_key_for_text_keeps_it_text(revision):
    assert read(f"m -sc.revision {revision}").engine.speculative_revision == revision


def test_the_hubs_token_goes_to_the_environment_alone(monkeypatch, caplog):
    monkeypatch.setenv("HF_TOKEN", "stored")
    read("m --hf-token")
    assert os.environ["HF_TOKEN"] == "stored"
    assert "hf_secret" not in repr(read("m --hf-token hf_secret")) + caplog.text
    assert os.environ["HF_TOKEN"] == "hf_secret"


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--tensor-paralel-size", " Did you mean --tensor-parallel-size?"),
        ("--max-model-length", " Did you mean --max-model-len?"),
        ("--hots", " Did you mean --host?"),
        ("--enable-eplb", ""),
        ("--num-gpus", ""),
        ("--vae-patch-parallel-size", ""),
        ("--enable-cpu-offload", ""),
        ("-x", ""),
    ],
)
def test_only_a_close_flag_is_suggested(flag, advice):
    with pytest.raises(ConfigError) as refusal:
        read(f"m {flag}")
    assert str(refusal.value) == f"Unknown flag {flag}.{advice}"


@pytest.mark.parametrize("seed", range(4))
def test_any_value_is_taken_or_refused_clearly_in_every_form(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    values = [None, True, 0, -1, 2, 1.5, 10**30, float("nan"), "", "a", "\0", "9" * 5000, "[", "1k"]
    values += [[], [""], [1], [["a"]], ["[1]"], {}, {"model": []}, {"a": {"b": None}}, "[" * 5000]
    options = serve.COMMAND.options
    names = [name for name, option in options.items() if not option.is_ignored]
    names.remove("log_level"), names.remove("uvicorn_log_level")  # They would outlast the test.
    draw, path, taken = random.Random(seed), tmp_path / "config.yaml", 0
    for _ in range(100):
        name, value = draw.choice(names), draw.choice(values)
        path.write_text(f"{name}: {json.dumps(value)}")
        with suppress(ConfigError):
            engine_config({"model": "m", name: value})
        for arguments in ([as_flag(name), str(value)], ["--config", str(path)]):
            with suppress(ConfigError):
                msgspec.msgpack.encode(read_settings(serve.COMMAND, ["m", *arguments]))
                taken += 1
    assert taken > 20


def test_every_field_of_a_config_has_one_option():
    listed = [option.field_name or option.name for option in ungrouped(serve.COMMAND.groups)]
    for name in EngineConfig.__struct_fields__ + ServerConfig.__struct_fields__:
        assert listed.count(name) == 1, name


def test_no_secret_option_ends_in_a_field_that_the_server_shows():
    secret = {
        each.field_name or each.name for each in serve.COMMAND.options.values() if each.secret
    }
    fields = EngineConfig.__struct_fields__ + ServerConfig.__struct_fields__
    assert secret.intersection(fields) == set(SECRET_FIELDS)


def test_no_spelling_is_declared_twice():
    server = ungrouped(serve.COMMAND.groups)
    spellings = [name for option in server + NO_EFFECT + MISSING for name in option.spellings]
    assert {name for name in spellings if spellings.count(name) > 1} == set()


def test_help_shows_defaults_and_the_form_of_a_switch_that_changes_it(capsys):
    assert main(["serve", "m", "--help=all"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "--port N 0 takes any free port [8000]" in shown
    assert "--max-body-bytes N The largest request [32M]" in shown
    assert "--no-speculation Do not draft" in shown
    assert "--swap-space" not in shown


def test_the_module_runs_as_the_command_and_help_loads_nothing_heavy():
    script = f"""
import runpy, sys
for command in {list(COMMANDS)}:
    sys.argv[1:] = [command, "--help"]
    try:
        runpy.run_module("surefoot", run_name="__main__")
    except SystemExit as end:
        assert end.code == 0
sys.exit(" ".join({{"torch", "transformers", "starlette", "numpy"}} & sys.modules.keys()) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.findall(r"usage: surefoot (\S+)", done.stdout) == list(COMMANDS)


@pytest.mark.parametrize("page", option_docs.PAGES, ids=lambda page: page.name)
def test_the_docs_tables_are_current(page):
    text = page.read_text()
    assert "<!-- From scripts/option_docs.py" in text
    assert option_docs.updated(text) == text, "run python scripts/option_docs.py"
