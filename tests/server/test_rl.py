"""The routes for RL, called as SGLang's and vLLM's trainers call them. All is on loopback."""

import asyncio
import base64
import ctypes
import os
import pickle
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import save
from torch import distributed as c10d

from surefoot.server.app import ROUTES
from surefoot.server.openapi.replies import REPLIES
from tests import servers
from tests.frontend.control.helpers import PARAMS, PROMPT, fresh, tensors_of, trained
from tests.frontend.helpers import until
from tests.server.helpers import SHORT, data_of, in_process

pytestmark = pytest.mark.slow

NORM = "model.norm.weight"


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


@pytest.fixture(scope="module")
def running(tiny_llama, tmp_path_factory):
    nccl = tmp_path_factory.mktemp("nccl") / "libnccl.so"
    source = Path(__file__).parents[1] / "frontend/control/fake_nccl.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", nccl, source], check=True)
    flags = ["--api-key", "sk-user", "--admin-api-key", "sk-trainer", "--threads", 1]
    flags += ["--max-total-tokens", 4096, "--no-speculation", "--enable-sleep-mode"]
    with servers.launch(tiny_llama, *flags, env={"VLLM_NCCL_SO_PATH": str(nccl)}) as server:
        server.http.headers["Authorization"] = "Bearer sk-trainer"
        yield server
        assert "unexpected" not in server.log()


@pytest.fixture
def server(running, tiny_llama):
    if call(running, "GET /weight_info")["weight_version"] != "default":
        call(
            running,
            "/update_weights_from_disk",
            model_path=str(tiny_llama),
            weight_version="default",
        )
    return running


def call(server, route, status=200, **body):
    method, _, url = route.rpartition(" ")
    response = server.http.request(method or "POST", url, json=body or None)
    assert response.status_code == status, response.text
    if status == 200:
        [kind] = REPLIES[f"{method or 'POST'} {url.partition('?')[0]}"].json
        assert (
            response.json().keys()
            <= msgspec.json.schema(kind)["$defs"][kind.__name__]["properties"].keys()
        )
    return response.json()


def assert_serves(server, folder, version):
    fields = {"seed": 0, "max_tokens": PARAMS.max_tokens, "ignore_eos": True, "logprobs": 0}
    reply = server.http.post("/v1/completions", json={"prompt": PROMPT} | fields).json()
    [(_, _, ids, logprobs, _, _)], _ = fresh(folder)
    expected = [each[id].logprob for id, each in zip(ids, logprobs, strict=True)]
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == expected
    assert reply["metadata"] == {"weight_version": version}
    return reply


def trainer_store():
    """Returns its port too. Left to itself, a store would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    return c10d.TCPStore("127.0.0.1", port, 2, True, timedelta(seconds=60), **options), port


def described(tensors, types):
    return {
        "names": list(tensors),
        types: [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
        "shapes": [list(each.shape) for each in tensors.values()],
    }


def test_only_the_admin_key_changes_the_model(server):
    paths = [path for route in ROUTES if route.admin for path in route.paths]
    assert {"/sleep", "/update_weights", "/update_weights_from_disk"} < set(paths)
    for path in paths:
        for key in ("sk-user", "wrong"):
            response = server.http.post(path, headers={"Authorization": f"Bearer {key}"})
            assert response.status_code == 401, path
    assert "sk-trainer" not in server.http.get("/server_info").text


def test_every_protocol_names_the_weights_through_crashes_in_and_after_an_update(
    server, tiny_llama
):
    before = assert_serves(server, tiny_llama, "default")["system_fingerprint"]
    new = trained(tiny_llama)
    os.kill(pid := server.engine_pid(), signal.SIGSTOP)
    threading.Timer(
        0.3, os.kill, [pid, signal.SIGKILL]
    ).start()  # When it has been sent the update.
    sent = [base64.b64encode(save(tensors_of(new))).decode()]
    call(
        server,
        "/update_weights_from_tensor",
        serialized_named_tensors=sent,
        weight_version="step-7",
    )
    os.kill(server.engine_pid(), signal.SIGKILL)
    assert assert_serves(server, new, "step-7")["system_fingerprint"] != before
    for path, body in SHORT.items():
        assert '"weight_version":"step-7"' in server.http.post(path, json=body).text, path
        events = data_of(server.http.post(path, json=body | {"stream": True}).text.split("\n"))
        assert "'weight_version': 'step-7'" in str(events[-2:]), path
    call(server, "/update_weight_version", new_version="best")
    assert server.http.get("/get_model_info").json()["weight_version"] == "best"


def test_a_sample_that_is_sent_back_gets_the_logprobs_that_drew_it(server, tiny_llama):
    call(server, "/update_weights_from_disk", model_path=str(trained(tiny_llama)))
    body = {"prompt": PROMPT, "n": 3, "logprobs": 0, "return_token_ids": True, "temperature": 0.8}
    for sample in server.http.post("/v1/completions", json=body).json()["choices"]:
        start = len(prompt := sample["prompt_token_ids"])
        body = {
            "prompt": prompt + sample["token_ids"],
            "max_tokens": 0,
            "echo": True,
            "logprobs": 0,
        }
        [scored] = server.http.post("/v1/completions", json=body).json()["choices"]
        assert scored["logprobs"]["token_logprobs"][start:] == sample["logprobs"]["token_logprobs"]


def test_tensors_in_a_request_are_safetensors_and_never_a_pickle(server, tiny_llama, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    def send(data, status):
        encoded = [base64.b64encode(data).decode()]
        body = {"serialized_named_tensors": encoded, "weight_version": "sent"}
        return call(server, "/update_weights_from_tensor", status, **body)

    data = save(tensors_of(trained(tiny_llama)))
    for bad in (pickle.dumps([(NORM, Touches())]), data[:-1], b""):
        assert "not a safetensors file" in send(bad, 400)["message"]
    assert not (tmp_path / "unpickled").exists()
    send(data, 200)
    assert_serves(server, trained(tiny_llama), "sent")


def test_requests_wait_through_a_sleep(server, tiny_llama):
    for bad in (
        "/sleep?level=3",
        "/pause?mode=later",
        "/wake_up?tags=all",
        "/finish_weight_update",
    ):
        call(server, bad, 400)
    call(server, "/release_memory_occupation")
    assert call(server, "GET /is_sleeping") == {"is_sleeping": True}
    assert server.http.get("/health_generate").status_code == 200
    call(server, "/reset_prefix_cache")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(assert_serves, server, tiny_llama, "default")
        servers.wait_until(lambda: server.http.get("/load").json()["server_load"], "it waits")
        assert call(server, "/wake_up?tags=weights") == {"status": "sleeping"}
        assert not waiting.done()
        call(server, "/resume_memory_occupation", tags=["kv_cache"])
        waiting.result()


def test_requests_that_wait_for_a_pause_to_end_do_not_keep_its_end_out(engine):
    async def main():
        async with in_process(engine, max_requests=1) as client:
            await client.post("/pause")
            waiting = asyncio.create_task(client.post("/generate", json=SHORT["/generate"]))
            await until(lambda: engine.num_requests)
            paths = "/flush_cache", "/resume"
            return [(await client.post(path)).status_code for path in paths], await waiting

    statuses, reply = asyncio.run(main())
    assert (statuses, reply.status_code) == ([503, 200], 200)


def test_a_trainer_broadcasts_over_torch_distributed(server, tiny_llama, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    new = list(tensors_of(trained(tiny_llama)).items())
    first, rest = dict(new[:3]), dict(new[3:])
    store, port = trainer_store()
    group = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
    path = "/update_weights_from_distributed"
    assert "no such group" in call(server, path, 400, **described(first, "dtypes"))["message"]
    with ThreadPoolExecutor() as pool:
        joined = pool.submit(call, server, "/init_weights_update_group", **group, backend="gloo")
        # The keys under which SGLang's `init_custom_process_group` meets its peers.
        keys = c10d.PrefixStore("weight_update_group/weight_update_group//cpu/", store)
        peers = c10d.ProcessGroupGloo(keys, 0, 2, timedelta(seconds=60))
        joined.result()

        call(server, "/pause_generation")
        sent = pool.submit(call, server, path, **described(first, "dtypes"))
        for tensor in first.values():
            peers.broadcast(tensor, 0).wait()
        sent.result()
        options = {"load_format": "flattened_bucket", "weight_version": "2"}
        sent = pool.submit(call, server, path, **described(rest, "dtypes"), **options)
        peers.broadcast(
            torch.cat([each.view(-1).view(torch.uint8) for each in rest.values()]), 0
        ).wait()
        sent.result()
        assert call(server, "GET /weight_info") == {"weight_version": "default"}
        call(server, "/continue_generation")
        assert_serves(server, trained(tiny_llama), "2")

        # Requests are served during a transfer, and a trainer that dies in one changes nothing.
        old = tensors_of(tiny_llama)
        sent = pool.submit(call, server, path, 500, **described(old, "dtypes"))
        peers.broadcast(next(iter(old.values())), 0).wait()
        assert_serves(server, trained(tiny_llama), "2")
        del peers
        assert "could not be received" in sent.result()["message"]
    assert_serves(server, trained(tiny_llama), "2")


def test_a_trainer_sends_as_vllm_does(server, tiny_llama, tmp_path):
    odd = {"unused": torch.ones(3, dtype=torch.uint8)}  # So that the next tensor needs padding.
    store, port = trainer_store()
    os.mkfifo(pipe := tmp_path / "pipe")
    store.set(
        "broadcast_from/0/0", pickle.dumps(UniqueId.from_buffer_copy(bytes(pipe).ljust(128, b"\0")))
    )
    info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
    info |= {"packed": True, "packed_buffer_size_bytes": 10_007}
    assert "before 0.35" in str(call(server, "/init_weight_transfer_engine", 400, init_info=info))

    def update(tensors, update_info, status=200):
        data = b""
        for tensor in tensors.values():
            data += bytes(-len(data) % 16) + tensor.numpy().tobytes()
        call(server, "/start_weight_update")
        sent = pool.submit(call, server, "/update_weights", status, update_info=update_info)
        for start in range(0, len(data), 10_000):
            buffer = data[start : start + 10_000]
            wire.write(len(buffer).to_bytes(8, "little") + buffer)
        wire.flush() if tensors else wire.close()
        sent.result()

    with ThreadPoolExecutor() as pool:
        info |= {"use_load_plan": False}
        joined = pool.submit(call, server, "/init_weight_transfer_engine", init_info=info)
        with open(pipe, "wb") as wire:
            joined.result()
            new = odd | tensors_of(trained(tiny_llama))
            update(new, described(new, "dtype_names"))
            assert_serves(server, tiny_llama, "default")
            call(server, "/finish_weight_update", weight_version="a")
            assert_serves(server, trained(tiny_llama), "a")

            update(odd | tensors_of(tiny_llama), {"names": []})  # The same tensors as before.
            call(server, "/finish_weight_update", weight_version="b")
            assert_serves(server, tiny_llama, "b")

            update({}, {"names": []}, 500)
            assert "remote process exited" in str(call(server, "/finish_weight_update", 400))
    assert_serves(server, tiny_llama, "b")
