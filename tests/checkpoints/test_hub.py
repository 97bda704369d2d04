"""Fetching by name, from a small stand-in for the hub that, like a mirror, need list nothing."""

import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from surefoot.checkpoints import hub as hub_module
from surefoot.checkpoints import open_checkpoint, open_tokenizer_folder
from surefoot.core.errors import CheckpointError
from tests import tiny
from tests.checkpoints import gguf_writer
from tests.models.helpers import copy, load

MAIN, OLD = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.server.lists and self.path.startswith("/api/models/owner/model/tree/"):
            paths = [path for path in self.server.folder.rglob("*") if path.is_file()]
            names = [str(path.relative_to(self.server.folder)) for path in paths]
            entries = [{"type": "file", "path": name, "size": 1, "oid": ""} for name in names]
            return self.answer(200, {}, json.dumps(entries).encode())
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = {"main": MAIN, "v1": OLD, "refs/pr/1": OLD}.get(unquote(revision), revision)
        self.server.asked.append(file)
        self.server.authorization = self.headers["Authorization"]
        path = self.server.folder / file
        if planned := self.server.planned.get(file):
            self.server.planned[file] = planned[1:]
            if isinstance(planned[0], tuple):
                return self.answer(*planned[0])
            time.sleep(planned[0])
        if self.server.failure:
            return self.answer(*self.server.failure)
        if name != "owner/model" or commit not in (MAIN, OLD) or not path.is_file():
            return self.answer(404, {})
        body = path.read_bytes()
        self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_GET = do_HEAD

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = copy(tiny.shared(max_shard_size="200KB"), tmp_path / "repository")
        server.asked, server.failure, server.lists = [], None, False
        server.planned = {}  # For a file, its next answers: each a failure, or a delay.
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch_everything(name="owner/model", **options):
    checkpoint = open_checkpoint(name, **options)
    checkpoint.weight_files()
    return checkpoint.tokenizer_folder()


def test_files_are_fetched_only_when_needed(hub):
    (hub.folder / "consolidated.safetensors").write_bytes(b"never fetched")
    checkpoint = open_checkpoint("owner/model")
    assert (checkpoint.revision, checkpoint.identity) == (MAIN, f"owner/model@{MAIN}")
    assert {file for file in hub.asked if file} == {"config.json", "generation_config.json"}

    assert (checkpoint.tokenizer_folder() / "chat_template.jinja").is_file()
    assert not any("safetensors" in file for file in hub.asked)

    assert load("owner/model")[1].layers == 2
    assert "consolidated.safetensors" not in hub.asked


@pytest.mark.parametrize("stem", [None, "my-4bit.act-order"])
def test_autogptq_weights_are_found_by_their_settings(hub, tmp_path, stem):
    hub.folder = copy(tiny.shared_quantized("gptq-int4"), tmp_path / "gptq")
    settings = {"bits": 4, "group_size": 128, "model_file_base_name": stem}
    (hub.folder / "quantize_config.json").write_text(json.dumps(settings))
    name = f"{stem or 'gptq_model-4bit-128g'}.safetensors"
    (hub.folder / "model.safetensors").rename(hub.folder / name)
    assert [path.name for path in open_checkpoint("owner/model").weight_files()] == [name]

    hub.asked.clear()
    assert open_checkpoint("owner/model").weight_files() and not hub.asked


def test_a_cached_model_asks_the_hub_nothing(hub):
    (hub.folder / "generation_config.json").unlink()
    first = fetch_everything()
    hub.asked.clear()
    assert fetch_everything() == fetch_everything(revision=MAIN) == first
    assert hub.asked == []


def test_a_model_that_another_tool_cached_gets_its_missing_files(hub):
    folder = fetch_everything()
    (folder / "generation_config.json").unlink()
    assert open_checkpoint("owner/model").generation_config["eos_token_id"] == tiny.EOS_ID


def test_a_model_that_another_tool_cached_starts_while_the_hub_is_down(hub, caplog):
    folder = fetch_everything()
    shutil.rmtree(folder.parents[1] / ".no_exist")
    hub.asked.clear()
    hub.failure = (503, {})

    assert fetch_everything() == folder
    assert len(hub.asked) == 1, "no retries"
    assert "Using the cached files" in caplog.text


UNAUTHORIZED = (401, {"X-Error-Code": "RepoNotFound"})


@pytest.mark.parametrize("trouble", [0.3, UNAUTHORIZED, (401, {"X-Error-Code": "GatedRepo"})])
@pytest.mark.parametrize("file", ["chat_template.jinja", "generation_config.json", "config.json"])
def test_a_first_download_outlasts_passing_trouble(hub, monkeypatch, file, trouble):
    monkeypatch.setattr(hub_module, "QUICK_TIMEOUT_SECONDS", 0.1)
    hub.planned[file] = [trouble]
    assert (fetch_everything() / file).is_file()


@pytest.mark.parametrize("failure", [UNAUTHORIZED, (404, {"X-Error-Code": "RepoNotFound"})])
def test_a_file_that_the_hub_withholds_is_not_marked_as_absent(hub, failure):
    hub.planned["chat_template.jinja"] = [failure] * 2
    with pytest.raises(CheckpointError, match=r"Cannot download chat_template\.jinja"):
        fetch_everything()
    hub.planned.clear()
    assert (fetch_everything() / "chat_template.jinja").is_file()


def test_a_stale_index_on_the_hub(hub, tiny_llama):
    for shard in hub.folder.glob("*.safetensors"):
        shard.unlink()
    shutil.copy(tiny_llama / "model.safetensors", hub.folder)
    assert load("owner/model")[1].layers == 2
    hub.asked.clear()
    assert open_checkpoint("owner/model").weight_files() and not hub.asked


def test_the_token_is_sent_and_never_shown(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.failure = (403, {})
    with pytest.raises(CheckpointError) as caught:
        open_checkpoint("owner/model")
    assert hub.authorization == "Bearer hf_secret" and "hf_secret" not in str(caught.value)


def test_overrides_change_the_identity(hub):
    overrides = [{}, {"rms_norm_eps": 0.1}, {"rms_norm_eps": 0.2}]
    assert len({open_checkpoint("owner/model", overrides=o).identity for o in overrides}) == 3


@pytest.mark.parametrize(
    ("url", "revision"),
    [
        ("https://huggingface.co/owner/model", MAIN),
        ("https://huggingface.co/owner/model/", MAIN),
        ("https://huggingface.co/owner/model.git", MAIN),
        ("hf.co/owner/model?library=vllm#usage", MAIN),
        ("https://huggingface.co/owner/model/tree/v1", OLD),
        ("https://huggingface.co/owner/model/tree/refs%2Fpr%2F1", OLD),
        (f"https://huggingface.co/owner/model/blob/{OLD}/config.json", OLD),
    ],
)
def test_the_url_of_a_page(hub, url, revision):
    checkpoint = open_checkpoint(url)
    assert (checkpoint.name, checkpoint.revision) == ("owner/model", revision)


def test_revision_and_download_dir(hub, tmp_path):
    folder = fetch_everything(revision="v1", download_dir=str(tmp_path / "elsewhere"))
    assert folder.is_relative_to(tmp_path / "elsewhere") and folder.name == OLD


def test_a_repository_of_only_a_tokenizer(hub):
    (hub.folder / "config.json").unlink()
    assert (open_tokenizer_folder("owner/model") / "tokenizer_config.json").is_file()


@pytest.mark.parametrize(
    ("name", "revision", "failure", "message"),
    [
        ("owner/typo", None, None, "not a folder, and the hub has no config.json"),
        ("owner/model", "v9", None, "at revision 'v9'"),
        ("owner/typo-GGUF:Q8_0", None, None, "has no typo-Q8_0.gguf"),
        ("owner/model", None, (401, {"X-Error-Code": "RepoNotFound"}), "set HF_TOKEN"),
        ("owner/model", None, (403, {"X-Error-Code": "GatedRepo"}), "is gated"),
        ("owner/model", None, (403, {}), "config.json .* answered with status 403"),
    ],
)
def test_refusals_are_explained(hub, name, revision, failure, message):
    hub.failure = failure
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(name, revision)


@pytest.mark.parametrize(
    ("name", "lists", "first"),
    [
        ("owner/model:Q4_K_M", False, "model-Q4_K_M.gguf"),
        ("hf.co/owner/model:q8_0", True, "Q8_0/other-Q8_0-00001-of-00002.gguf"),
        ("owner/model/Q8_0/other-Q8_0-00002-of-00002.gguf", False, "Q8_0/other-Q8_0-00001"),
        ("https://huggingface.co/owner/model/blob/v1/model-Q4_K_M.gguf?a=b", False, "model-Q4"),
    ],
)
def test_a_gguf_model_is_fetched_alone_and_once(hub, tmp_path, name, lists, first):
    hub.lists = lists
    shutil.copy(gguf_writer.shared()[0], hub.folder / "model-Q4_K_M.gguf")
    (hub.folder / "mmproj-Q8_0.gguf").write_bytes(b"never fetched")
    (hub.folder / "Q8_0").mkdir()
    for part in gguf_writer.shared(parts=2)[0].parent.glob("*.gguf"):
        shutil.copy(part, hub.folder / "Q8_0" / f"other-Q8_0{part.name[-20:]}")

    checkpoint = open_checkpoint(name)

    assert checkpoint.name.startswith(f"owner/model/{first}")
    assert checkpoint.identity == f"{checkpoint.name}@{OLD if 'v1' in name else MAIN}"
    assert {*(tmp_path / "cache").rglob("*.gguf")} == {*checkpoint.weight_files()}
    hub.asked.clear()
    hub.lists = False
    assert open_tokenizer_folder(name) == checkpoint.weight_files()[0] and not hub.asked


def test_a_missing_quantization_is_answered_with_those_that_there_are(hub):
    hub.lists = True
    (hub.folder / "model-Q4_K_M.gguf").write_bytes(b"never fetched")
    with pytest.raises(CheckpointError, match=r"no GGUF models of type Q4_K\..*model-Q4_K_M.gguf"):
        open_checkpoint("owner/model:Q4_K")


def test_offline_mode(hub, monkeypatch):
    open_checkpoint("owner/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="not cached: HF_HUB_OFFLINE is set"):
        load("owner/model")
