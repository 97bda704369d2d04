"""Where the dispatcher sends sequences, and what real caches then hit."""

from random import Random

import pytest
from msgspec.structs import replace

from surefoot import SamplingParams
from surefoot.core.images import Image
from surefoot.core.messages import Load, StepResult, Submit, Update
from surefoot.frontend.replicas.prefixes import Prefixes, page_keys
from surefoot.frontend.replicas.replica import State
from surefoot.frontend.requests.group import RequestGroup
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.supervision.crashes import CrashNote
from tests.frontend.helpers import engine_info, processor, running, state_of


def tokens(seed, count):
    return Random(seed).choices(range(40, 90), k=count)


def send(dispatcher, prompt, **params):
    """The request, once it has been routed."""
    [request] = processor().process([Request(prompt, SamplingParams(**params))], 0)
    dispatcher.admit(RequestGroup([request], engine_info()))
    dispatcher.dispatch()
    return request


def answered(dispatcher, prompt, answer=(50,)):
    """The index of the replica that answers."""
    [sample] = send(dispatcher, prompt, max_tokens=len(answer)).samples
    result = StepResult([Update(sample.id, list(answer), finish="length")], Load())
    dispatcher.apply(dispatcher.replicas[sample.replica], result)
    return sample.replica


def loads(dispatcher):
    return [len(replica.sequences) for replica in dispatcher.replicas]


def test_new_chats_spread_and_each_comes_back_to_its_prompt_and_its_answer():
    dispatcher, *_ = running(4)
    chats = [(tokens(i, 8), tokens(-i, 100)) for i in range(1, 9)]
    homes = [answered(dispatcher, *chat) for chat in chats]
    assert sorted(homes) == [0, 0, 1, 1, 2, 2, 3, 3]
    for home, (prompt, answer) in reversed(list(zip(homes, chats, strict=True))):
        assert answered(dispatcher, [*prompt, *answer, 60]) == home


@pytest.mark.parametrize(
    ("length", "busier", "stays"),
    [(40, 4, False), (100, 4, True), (480, 15, True), (480, 16, False)],
)
def test_a_chat_stays_unless_its_replica_is_too_busy_for_its_prefix(length, busier, stays):
    dispatcher, *replicas = running(2)
    home = answered(dispatcher, tokens(0, length))
    replicas[1 - home].state = State.STALLED
    send(dispatcher, [50], n=busier)
    replicas[1 - home].state = State.SERVING
    assert (answered(dispatcher, tokens(0, length + 9)) == home) == stays


def test_a_common_system_prompt_neither_crowds_one_replica_nor_leaves_the_others_empty():
    dispatcher, *_ = running(4)
    homes = [answered(dispatcher, tokens(0, 300) + tokens(i, 100)) for i in range(1, 33)]
    assert min(map(homes.count, range(4))) >= 6

    dispatcher, *_ = running(4)
    for i in range(1, 65):
        send(dispatcher, tokens(0, 300) + tokens(i, 100))
    assert max(loads(dispatcher)) - min(loads(dispatcher)) <= 2


def test_samples_share_a_long_prompt_until_that_replica_is_much_busier():
    for n, expected in ((3, [0, 3]), (64, [32, 32])):
        dispatcher, *_ = running(2)
        send(dispatcher, tokens(0, 480), n=n)
        assert sorted(loads(dispatcher)) == pytest.approx(expected, abs=n // 32)


def test_a_prompt_that_waits_to_be_read_counts_as_load():
    dispatcher, *replicas = running(2)
    [sample] = send(dispatcher, tokens(0, 480)).samples
    assert replicas[sample.replica].load == 2
    dispatcher.apply(replicas[sample.replica], StepResult([Update(sample.id, [50])], Load()))
    assert replicas[sample.replica].load == 1


def test_a_page_is_known_by_all_that_the_engine_knows_it_by():
    plain = state_of(tokens(0, 100)).submit
    image = Image(key="a", start=40, rows=2, columns=2)
    prefixes = Prefixes(pages=3)
    prefixes.add(page_keys(plain, plain.tokens))
    for changes, pages in [
        ({}, 3),
        ({"cache_salt": "other"}, 0),
        ({"adapter": "other"}, 0),
        ({"images": [image]}, 1),
        ({"tokens": [*plain.tokens[:70], 7, *plain.tokens[71:]]}, 2),
    ]:
        other = replace(plain, **changes)
        assert prefixes.match(page_keys(other, other.tokens)) == pages

    prefixes.add(page_keys(plain, tokens(1, 32)))
    assert prefixes.match(page_keys(plain, plain.tokens)) == 2, "the last page is evicted first"


@pytest.mark.parametrize("hangs", [False, True])
def test_a_suspect_does_not_get_the_last_replica_while_another_may_come_back(hangs):
    dispatcher, *replicas = running(3)
    [suspect] = send(dispatcher, [50]).samples
    for _ in range(2):
        replica = replicas[suspect.replica]
        dispatcher.evacuate(replica) if hangs else dispatcher.recover(replica, None)
        dispatcher.dispatch()
    [innocent] = send(dispatcher, [60]).samples
    assert suspect.id is None and innocent.id is not None

    spare = next(each for each in replicas if each.state is not State.SERVING)
    dispatcher.join(spare, engine_info())
    assert [type(command) for command in dispatcher.take_commands(spare)] == [Submit]
    assert send(dispatcher, [60]).samples[0].replica == innocent.replica != suspect.replica


def test_a_suspect_that_runs_alone_lets_no_more_of_its_group_through():
    dispatcher, *replicas = running(3)
    group = RequestGroup([state_of(n=200)], engine_info(max_num_seqs=4))
    dispatcher.admit(group)
    dispatcher.dispatch()
    suspect = group.requests[0].samples[0]
    for _ in range(2):
        dispatcher.recover(crashed := replicas[suspect.replica], CrashNote(0, [(suspect.id, 1)]))
        dispatcher.dispatch()
    dispatcher.join(crashed, engine_info())
    dispatcher.dispatch()
    assert sorted(loads(dispatcher)) == [0, 1, 8]
