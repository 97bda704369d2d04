"""Rare changes to a running engine. Each is carried out between two steps, whole or not at all."""

from msgspec import Struct

from surefoot.core.adapters import AdapterFiles


class FlushCache(Struct, tag=True, frozen=True):
    """Forgets all cached prefixes that no sequence holds, and what lookup has learnt."""


class Source(Struct, frozen=True):
    """A checkpoint of the model that the engine was started with."""

    model: str
    revision: str | None = None


class Reload(Struct, tag=True, frozen=True):
    """Drops all that was computed, and says what the engine is to hold from now on.

    The engine must have no sequences, and gets none until it holds both weights and caches.
    """

    source: Source | None = None  # Of new weights, which are checked even if they are not held.
    weights: bool = True
    caches: bool = True


class Free(Struct, tag=True, frozen=True):
    """Gives back the memory of the caches, and perhaps that of the weights."""

    weights: bool


class LoadWeights(Struct, tag=True, frozen=True):
    """Loads new weights beside the old, which they then replace. The caches must be freed first.

    Without a source, it loads the same weights again, if they have been freed.
    """

    source: Source | None


class OpenCaches(Struct, tag=True, frozen=True):
    """Gives the worker new runners, with empty caches of the same sizes."""


class LoadAdapter(Struct, tag=True, frozen=True):
    """It changes nothing if an adapter of the same digest is loaded."""

    files: AdapterFiles


class UnloadAdapter(Struct, tag=True, frozen=True):
    """No sequence in the engine may have it."""

    digest: str


WorkerOrder = (
    LoadAdapter | UnloadAdapter | Free | LoadWeights | OpenCaches
)  # Every rank carries these out.
Order = FlushCache | Reload | WorkerOrder
