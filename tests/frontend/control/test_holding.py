"""What becomes of open requests when the engine is paused, updated, put to sleep or killed."""

import asyncio
import os
import shutil
import signal
from dataclasses import replace

import pytest

from surefoot import AsyncEngineArgs, AsyncLLMEngine, SamplingParams, WeightVersionSpan
from surefoot.frontend.requests.group import RequestGroup
from surefoot.frontend.requests.inputs import Request
from tests.frontend.control.helpers import PARAMS, PROMPT, fresh, tensors_of, trained
from tests.frontend.helpers import SMALL, complete, engine_info, essence, running, state_of, until

LONG = SamplingParams(seed=0, max_tokens=400, ignore_eos=True, logprobs=0)


def test_a_hold_lets_the_whole_of_an_open_group_finish_and_starts_no_other():
    (dispatcher, replica), info = running(), engine_info(max_num_seqs=1)
    first, second = state_of(), state_of(n=3)
    dispatcher.admit(RequestGroup([first, second], info))
    assert len(dispatcher.take_commands(replica)) == 2  # The rest wait for room.
    emptied = dispatcher.hold(lets_finish=True)
    dispatcher.admit(late := RequestGroup([state_of()], info))
    dispatcher.abort([first])
    assert len(dispatcher.take_commands(replica)) == 2 and not emptied.done()  # Abort, Submit.
    dispatcher.abort([second])
    assert len(dispatcher.take_commands(replica)) == 1 and emptied.done()
    dispatcher.release()
    assert [each.request for each in dispatcher.take_commands(replica)] == [late.id]


@pytest.mark.slow
def test_open_requests_meet_updates_pauses_and_crashes(tiny_llama, llm, tmp_path):
    new = trained(tiny_llama)
    [whole] = llm.generate(PROMPT, LONG, use_tqdm=False)

    async def main(api):
        engine = api._engine

        async def begun(params=LONG):
            tokens = engine.stats().generation_tokens
            stream = await engine.submit([Request(PROMPT, params)])
            await until(lambda: engine.stats().generation_tokens > tokens)
            return stream

        async def answer():
            return essence((await complete(engine, [Request(PROMPT, PARAMS)]))[0])

        # An update waits, so the old weights make all of an open reply.
        stream = await begun()
        await api.update_weights_from_tensor(tensors_of(new), "new")
        [output] = await stream.results()
        assert essence(output) == essence(whole) and stream.weights.version == "default"

        stream = await begun(replace(LONG, n=200))
        await api.pause_generation()
        assert (await stream.results())[0].outputs[-1].finish_reason == "abort"
        await api.resume_generation()

        # A request that is kept goes on from its tokens alone, as if they were a prompt.
        stream = await begun(replace(LONG, n=20))  # So many that some are sure to be under way.
        await api.pause_generation(mode="keep")
        await api.update_weights_from_disk(tiny_llama, "old")
        await api.resume_generation()
        [output] = await stream.results()
        sample = max(output.outputs, key=lambda each: len(each.weight_versions))
        cut = sample.weight_versions[0].end
        spans = [WeightVersionSpan("new", 0, cut), WeightVersionSpan("old", cut, 400)]
        assert sample.weight_versions == spans
        scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
        [scored] = llm.generate([whole.prompt_token_ids + sample.token_ids], scoring, False)
        assert scored.prompt_logprobs[cut - 400 :] == sample.logprobs[cut:]

        # An engine that dies asleep is replaced when it is woken, or given the weights
        # that have overwritten its own.
        await api.update_weights_from_disk(folder := shutil.copytree(tiny_llama, tmp_path / "run"))
        await api.sleep()
        waiting = asyncio.create_task(answer())
        os.kill(pid := engine.pid, signal.SIGKILL)
        await until(lambda: engine.stats().restarts == 1)
        await asyncio.sleep(0.2)
        assert engine.pid == pid and not waiting.done()
        shutil.copytree(new, folder, dirs_exist_ok=True)
        await api.update_weights_from_disk(folder)
        await api.wake_up()
        assert await waiting == fresh(new)

    with AsyncLLMEngine(AsyncEngineArgs(tiny_llama, **SMALL, speculation=False)) as api:
        asyncio.run(main(api))
