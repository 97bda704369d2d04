from array import array
from random import Random

import pytest

from surefoot.core.batch import Span
from surefoot.workers.ranks.page_tables import ReceivedTables, SentTables


@pytest.mark.parametrize("in_flight", [1, 3])
def test_followers_get_every_table_and_are_sent_only_what_is_new(in_flight):
    random, sent, received = Random(0), SentTables(in_flight), ReceivedTables(3)
    micro_batches = [[array("i") for _ in range(6)] for _ in range(in_flight)]
    whole = shortened = 0
    for tables in 300 * micro_batches:
        for table in tables:
            match random.randrange(40):
                case 0:  # Preempted.
                    del table[:]
                case 1 if table:  # A page is replaced by an equal, cached one.
                    table[random.randrange(len(table))] = random.randrange(99)
                case _:
                    table.append(random.randrange(99))
        batch = [Span(table, 0, [1]) for table in random.sample(tables, random.choice([5, 6]))]
        short, extends = sent.shorten(batch)

        assert received.restore(short, extends) == batch
        whole += sum(len(span.pages) for span in batch)
        shortened += sum(len(span.pages) for span in short)
    assert shortened < whole / 4
