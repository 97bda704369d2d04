"""Sends a sequence where most of its prefix is cached, unless that replica is much busier."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from surefoot.core.batch import PAGE_SIZE
from surefoot.frontend.replicas.prefixes import page_keys
from surefoot.frontend.replicas.replica import Replica
from surefoot.frontend.requests.sample import Sample
from surefoot.frontend.requests.state import RequestState

# A replica may run one sequence more than the least busy for each so many tokens that it saves.
TOKENS_PER_SEQUENCE = 12
# But never this many more, once that is half as many again. Or long chats would stay where they
# are, and a replica that has been replaced would get only new ones.
MUCH_BUSIER = 16
# A prefix that this many prompts have shared, such as a system prompt, attracts no more. Otherwise
# a light load would stay on one replica, and leave the others' caches empty.
COMMON_USES = 8


class Router:
    def __init__(self) -> None:
        self._prompt_keys: WeakKeyDictionary[RequestState, list[int]] = WeakKeyDictionary()

    def route(self, request: RequestState, replicas: Sequence[Replica]) -> tuple[Replica, int]:
        """One of `replicas`, and how many tokens of the prompt it should have cached."""
        keys = self._keys(request)
        pages = {replica: replica.prefixes.match(keys) for replica in replicas}
        chosen = min(replicas, key=lambda each: (each.load, each.prefixes.evicts()))
        best = max(replicas, key=lambda each: (pages[each], -each.load))
        if saved := (pages[best] - pages[chosen]) * PAGE_SIZE:
            # A copy of the prefix would serve later prompts too: about as many as have come so far.
            uses = 1 + best.prefixes.uses(keys[pages[best] - 1])
            busier = best.load - chosen.load
            much_busier = busier >= max(min(MUCH_BUSIER, best.max_num_seqs), chosen.load // 2)
            pays = saved > uses * busier * TOKENS_PER_SEQUENCE
            if pays and uses <= COMMON_USES and not much_busier:
                chosen = best
        if pages[chosen]:
            chosen.prefixes.count_use(keys[pages[chosen] - 1])
        chosen.prefixes.add(keys)
        return chosen, pages[chosen] * PAGE_SIZE

    def note_output(self, request: RequestState, sample: Sample, replica: Replica) -> None:
        """A chat's next prompt repeats this answer, whose pages the replica has cached."""
        submit = request.submit
        tokens = submit.tokens + sample.tokens[:-1]  # The last token's KV is never computed.
        replica.prefixes.add(page_keys(submit, tokens, self._keys(request)))

    def _keys(self, request: RequestState) -> list[int]:
        if (keys := self._prompt_keys.get(request)) is None:
            keys = self._prompt_keys[request] = page_keys(request.submit, request.submit.tokens)
        return keys
