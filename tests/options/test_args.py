import argparse
import shlex
import subprocess
import sys

import pytest

from surefoot import AsyncEngineArgs, ConfigError, EngineArgs
from surefoot.cli import serve
from surefoot.cli.command import read_settings
from surefoot.core.config import EngineConfig
from surefoot.options.args import engine_config
from surefoot.options.unsupported import MISSING


def config(**keywords):
    return engine_config({"model": "m"} | keywords)


def test_every_dialect_of_speculation_ends_in_one_config():
    expected = EngineConfig(model="m", speculative_model="d", num_speculative_tokens=5)
    assert config(speculative_model="d", num_speculative_tokens=5) == expected
    assert config(speculative_config={"model": "d", "num_speculative_tokens": 5}) == expected
    sglang = {"speculative_draft_model_path": "d", "speculative_num_steps": "5"}
    assert config(speculative_algorithm="STANDALONE", **sglang) == expected
    assert config(speculative_model="[ngram]") == config(speculative_config='{"method": "ngram"}')
    assert not config(num_speculative_tokens=0).speculation


def test_values_are_taken_as_the_peers_write_them():
    given = config(context_length="32K", dtype="half", max_total_tokens="1.5k", threads=None)
    assert (given.max_model_len, given.dtype, given.max_total_tokens) == (32768, "float16", 1500)
    assert config(max_model_len=-1, chunked_prefill_size=-1, tensor_parallel_size=1) == config()
    assert not config(disable_radix_cache=True).enable_prefix_caching


def test_a_keyword_without_meaning_here_gets_one_log_line(caplog):
    old = {"engine_use_ray": True, "enable_p2p_check": True, "swap_space": 0}
    assert config(**old) == config()
    assert [message.split()[0] for message in caplog.messages] == list(old)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"max_model_length": 5}, "Did you mean max_model_len?"),
        ({"speculative_config": {"modle": "d"}}, "Did you mean 'model'?"),
        ({"nnodes": 2}, "joining machines without Ray"),
        ({"enable_lora": False, "lora_modules": "a=b"}, "needs enable_lora"),
        ({"use_ray": True, "distributed_executor_backend": "mp"}, "one setting"),
        ({"tp": 4, "speculative_draft_tensor_parallel_size": 2}, "which is 4"),
        ({"mem_fraction_static": 90}, "from 0.01 to 1"),
        ({"speculative_config": {"method": "wibble"}}, "wibble"),
        ({"speculative_config": {"method": "mtp"}, "mtp": False}, "needs mtp, which is off"),
        ({"speculative_config": {"method": "draft_model"}}, "needs speculative_model"),
        ({"self_draft": True, "speculative_model": "d"}, "each name a draft"),
        ({"speculative_config": "{"}, "JSON object"),
        ({"max_num_seqs": 0}, "max_num_seqs must be from 1"),
        ({"max_num_seqs": 1.5}, "an integer"),
        ({"watchdog_timeout": "nan"}, "watchdog_timeout"),
        ({"dtype": "int3"}, "one of bfloat16"),
        ({"max_model_len": 64, "context_length": 32}, "one setting"),
        ({"model": None}, "No model"),
    ],
)
def test_a_bad_keyword_is_refused_with_its_cause(keywords, cause):
    with pytest.raises(ConfigError) as refusal:
        config(**keywords)
    assert cause in str(refusal.value)


def test_engine_args_can_be_read_and_assigned():
    args = AsyncEngineArgs(model="m")
    assert engine_config(vars(args)) == config()
    args.max_num_seqs += 1
    assert engine_config(vars(args)).max_num_seqs == 129


@pytest.mark.parametrize("off", [None, False, [], ""])
def test_a_keyword_that_turns_a_missing_feature_off_is_accepted(off, caplog):
    names = [option.name for option in MISSING if option.kind is not bool or off in (None, False)]
    names.append("lora_modules")
    assert config(**dict.fromkeys(names, off)) == config()
    assert config(pipeline_parallel_size=1, cpu_offload_gb=0.0) == config()
    assert not caplog.messages


def test_the_settings_of_a_feature_that_is_off_are_accepted():
    assert config(enable_lora=False, max_lora_rank=64, max_loras=4, port=1) == config()


def test_engine_args_do_not_show_the_hubs_token():
    assert (
        repr(AsyncEngineArgs("m", hf_token="hf_a")) == "AsyncEngineArgs(hf_token='...', model='m')"
    )


@pytest.mark.parametrize(
    "line",
    [
        "",
        "--max-model-len 32k --dtype half -tp 2 --enforce-eager --max_num_seqs 3",
        "--no-enable-prefix-caching --trust-remote-code --swap-space 4 -q awq -O3 -pp 1",
        "--disable-radix-cache --worker-use-ray --no-async-scheduling --context-length -1",
        """--speculative-config '{"model": "d", "policy": "fixed"}' --rope-theta 1e6""",
    ],
)
def test_a_scripts_parser_reads_flags_as_the_command_does(line):
    arguments = ["--model", "m", *shlex.split(line)]
    args = EngineArgs.add_cli_args(argparse.ArgumentParser()).parse_args(arguments)
    expected = read_settings(serve.COMMAND, arguments).engine
    assert engine_config(vars(EngineArgs.from_cli_args(args))) == expected
    assert engine_config(vars(args)) == expected  # As in LLM(**vars(args)).


def test_a_scripts_own_flags_and_defaults_stay(caplog, capsys):
    parser = argparse.ArgumentParser()
    parser.add_argument("-q", "--quiet", action="store_true")
    EngineArgs.add_cli_args(parser)
    parser.add_argument("--dp", type=int)
    parser.set_defaults(model="m")

    args = parser.parse_args(["-q", "--dp", "4", "--max-logprobs", "3"])

    assert (args.quiet, args.dp, args.max_logprobs, args.tensor_parallel_size) == (True, 4, 3, 1)
    assert engine_config(vars(EngineArgs.from_cli_args(args))) == config(max_logprobs=3)
    assert not caplog.messages
    assert "--no-speculation" in parser.format_help()
    with pytest.raises(SystemExit):
        parser.parse_args(["--threads", "0"])
    assert "--threads: the value must be from 1" in capsys.readouterr().err


@pytest.mark.slow
def test_nothing_heavy_is_imported_before_it_is_used(tiny_llama):
    script = """
import sys
def absent(*names):
    assert not (found := sys.modules.keys() & set(names)), found
import surefoot
absent("msgspec", "surefoot.frontend")
from surefoot import LLM, SamplingParams
absent("torch", "transformers", "starlette", "llguidance", "surefoot.frontend.supervision.process")
engine = surefoot.AsyncLLMEngine.from_engine_args(surefoot.AsyncEngineArgs(sys.argv[1]))
absent("torch", "starlette")
"""
    subprocess.run([sys.executable, "-c", script, tiny_llama], check=True)
