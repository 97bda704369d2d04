"""Turns the proposers' scores into probabilities, by how often each kind of guess was right."""

from collections.abc import Mapping

# A kind of evidence, and the odds that it gives each token against "something that nobody offered".
Offer = tuple[str, Mapping[int, float]]

_PRIOR_HITS = 2.0  # The prior counts for this many observed hits.
_MAX_WINDOW = 150.0  # The estimates follow about this many of the latest hits.


class Calibrator:
    """A factor on each kind's odds.

    A token's weight is the sum of its scaled odds, and its chance is its weight over one plus all
    weights. So offers that agree add up, and a strong offer crowds out weak ones. The factors are
    running maximum-likelihood estimates: a kind's hits, over what its unscaled odds predicted.
    """

    def __init__(self, prior: float = 1.0) -> None:
        self._prior = prior  # The factor of a kind that has no record.
        self._factors: dict[str, float] = {}
        # Moving sums of the hits and of the predicted hits, and the evidence seen since the start.
        self._records: dict[str, tuple[float, float, float]] = {}

    def chances(self, offers: list[Offer]) -> list[tuple[int, float]]:
        weights = self._weights(offers)
        total = 1 + sum(weights.values())
        return [(token, weight / total) for token, weight in weights.items()]

    def learn(self, offers: list[Offer], token: int) -> None:
        """`token` came next. The kinds that offered it share the hit, by their weights."""
        weights = self._weights(offers)
        total = 1 + sum(weights.values())
        for kind, odds in offers:
            factor = self._factors.get(kind, self._prior)
            hit = factor * odds[token] / weights[token] if odds.get(token) else 0.0
            chance = sum(odds.values()) / total
            record = self._records.get(kind) or (_PRIOR_HITS, _PRIOR_HITS / factor, 0.0)
            hits, predicted, seen = record
            # Early predictions depend on factors that were still far off, so the window starts
            # short and grows with the evidence.
            evidence = max(hit, factor * chance)
            kept = 1 - evidence / min(4 * _PRIOR_HITS + seen / 4, _MAX_WINDOW)
            hits, predicted = kept * hits + hit, kept * predicted + chance
            self._records[kind] = hits, predicted, seen + evidence
            self._factors[kind] = hits / predicted

    def _weights(self, offers: list[Offer]) -> dict[int, float]:
        weights: dict[int, float] = {}
        for kind, odds in offers:
            factor = self._factors.get(kind, self._prior)
            for token, value in odds.items():
                weights[token] = weights.get(token, 0.0) + factor * value
        return weights
