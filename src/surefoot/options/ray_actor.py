"""Fits the options of an engine that starts inside a Ray actor to what that actor holds."""

import logging
from collections.abc import Callable
from typing import Any

from surefoot.core.errors import ConfigError
from surefoot.system.ray_context import joined_ray, ray_context

logger = logging.getLogger(__name__)

_BACKEND = "distributed_executor_backend"


def fit_to_actor(values: dict[str, Any], spell: Callable[[str], str]) -> None:
    """Ranks are local if the actor holds enough for all. Else they use its placement group."""
    ray, actor = joined_ray(), ray_context()
    if not (ray and (actor.cpus or actor.gpus or actor.group)):
        return
    replicas = values.get("data_parallel_size", 1)
    ranks = replicas * values.get("tensor_parallel_size", 1)
    ranks *= values.get("pipeline_parallel_size", 1)
    bundles = ray.util.get_current_placement_group().bundle_specs if actor.group else []
    device = values.get("device", "auto")
    if device == "auto":
        offers = bundles or [ray.cluster_resources()]
        device = "cuda" if any(offer.get("GPU") for offer in offers) else "cpu"

    if device == "cuda":
        holds_all = len(actor.gpus) >= ranks
    else:
        holds_all = len(bundles) < 2 and actor.cpus >= ranks * values.get("threads", 1)
    short_of_gpus = device == "cuda" and actor.gpus and not holds_all
    if holds_all and ranks > 1:
        logger.info("This Ray actor holds enough for %d ranks, so they run as its children.", ranks)
        values[_BACKEND] = "mp"
    elif ranks > 1 and (len(bundles) > 1 or short_of_gpus):
        values.setdefault(_BACKEND, "ray")

    local = values.get(_BACKEND, "mp") == "mp"
    if local and short_of_gpus:
        raise ConfigError(
            f"This Ray actor holds {len(actor.gpus)} of the {ranks} GPUs that the ranks need. "
            f"Raise its num_gpus, or set {spell(_BACKEND)} to ray."
        )
    if actor.cpus and (local or replicas == 1):  # Replicas that Ray places reserve their own.
        values.setdefault("threads", max(1, int(actor.cpus) // (ranks if local else 1)))
