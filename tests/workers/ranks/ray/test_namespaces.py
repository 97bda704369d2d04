"""Clusters of several nodes, each in a network namespace, which serve a real model over HTTP."""

import pytest

from surefoot.checkpoints import open_checkpoint
from tests.workers.ranks.ray.clusters import needs_namespaces, run_in_namespaces
from tests.workers.ranks.ray.two_nodes import MODEL

pytestmark = [pytest.mark.slow, pytest.mark.thorough, pytest.mark.timeout(900), needs_namespaces]


@pytest.fixture(autouse=True)
def downloaded():
    checkpoint = open_checkpoint(MODEL)  # The nodes reach nothing but each other.
    checkpoint.weight_files(), checkpoint.tokenizer_folder()


def test_two_nodes_survive_the_loss_of_a_rank():
    run_in_namespaces("tests.workers.ranks.ray.two_nodes", 2)


@pytest.mark.parametrize(
    ("nodes", "cpus", "replicas", "flags"),
    [
        pytest.param(4, 3, 3, [], id="whole replicas"),
        pytest.param(7, 1, 2, ["--pipeline-parallel-size", 2], id="one stage a node"),
    ],
)
def test_no_request_notices_a_node_that_is_killed_or_cut_off(nodes, cpus, replicas, flags):
    run_in_namespaces("tests.workers.ranks.ray.lost_nodes", 1 + nodes, cpus, replicas, *flags)
