"""Runs a workload: a warm-up, then rounds in which the servers take turns."""

from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from time import perf_counter

from msgspec.structs import replace

from surefoot.bench.prompts import PromptSource
from surefoot.bench.servers import Server
from surefoot.bench.workload import BenchError, Conversation, Round, Workload

_WARMUP_TOKENS = 32
_MEMORY_INTERVAL = 0.5


def measure(
    servers: list[Server], workload: Workload, prompts: PromptSource, advance: Callable[[], object]
) -> dict[str, list[Round]]:
    """Each server's rounds. `advance` is called whenever a server ends one, warm-ups included."""
    tokenizer = servers[0].client
    if not workload.is_chat and (workload.prompt_tokens or workload.max_prompt_tokens):
        _check_one_tokenizer(servers)

    brief = replace(workload, output_tokens=min(workload.output_tokens, _WARMUP_TOKENS))
    for _ in range(workload.warmup):
        conversations = prompts.next_round(workload, tokenizer, warmup=True)
        for server in servers:
            _take_turn(server, conversations, brief, watch_memory=True)
            advance()

    rounds: dict[str, list[Round]] = {server.client.name: [] for server in servers}
    for number in range(workload.rounds):
        conversations = prompts.next_round(workload, tokenizer)
        # Alternating the order cancels a drift in the machine's speed.
        for server in reversed(servers) if number % 2 else servers:
            rounds[server.client.name].append(_take_turn(server, conversations, workload))
            advance()
    return rounds


def _take_turn(
    server: Server,
    conversations: list[Conversation],
    workload: Workload,
    watch_memory: bool = False,
) -> Round:
    # This pool's threads are daemons, so Ctrl-C does not wait for the replies to end.
    with ThreadPool(workload.streams) as pool:
        start = perf_counter()
        work = pool.map_async(lambda c: server.client.converse(c, workload), conversations, 1)
        while watch_memory and not work.ready():
            server.sample_memory()
            work.wait(_MEMORY_INTERVAL)
        replies = [reply for conversation in work.get() for reply in conversation]
        seconds = perf_counter() - start
    server.sample_memory()
    return Round(seconds, replies)


def _check_one_tokenizer(servers: list[Server]) -> None:
    first, *others = (server.client for server in servers)
    probe = "The same words must give the same tokens."
    for other in others:
        if other.tokenize(probe) != first.tokenize(probe):
            raise BenchError(
                f"{first.name} and {other.name} have different tokenizers, so they cannot be "
                "sent the same token ids. Use --api chat."
            )
