"""Turns what proposers claim into chances, by how their claims have fared."""

from collections.abc import Mapping

# A kind of evidence, and the odds that it gives each token against "something that nobody offered".
Offer = tuple[str, Mapping[int, float]]

_PRIOR_WINS = 2.0  # How many wins a proposer's word is worth before any is seen.
_MEMORY = 150.0  # In wins.


class Trust:
    """A factor on each kind's odds.

    A token's weight is the sum of its scaled odds, and its chance is its weight over one plus all
    weights. So offers that agree add up, and a strong offer crowds out weak ones. The factors are
    running maximum-likelihood estimates: wins over the wins that were due at face value.
    """

    def __init__(self) -> None:
        self._factors: dict[str, float] = {}
        self._records: dict[str, tuple[float, float]] = {}

    def chances(self, offers: list[Offer]) -> list[tuple[int, float]]:
        weights = self._weights(offers)
        total = 1 + sum(weights.values())
        return [(token, weight / total) for token, weight in weights.items()]

    def learn(self, offers: list[Offer], token: int) -> None:
        weights = self._weights(offers)
        total = 1 + sum(weights.values())
        for kind, odds in offers:
            factor = self._factors.get(kind, 1.0)
            won = factor * odds[token] / weights[token] if odds.get(token) else 0.0
            due = sum(odds.values()) / total
            kept = 1 - max(won, factor * due) / _MEMORY
            wins, dues = self._records.get(kind, (0.0, 0.0))
            wins, dues = self._records[kind] = kept * wins + won, kept * dues + due
            self._factors[kind] = (wins + _PRIOR_WINS) / (dues + _PRIOR_WINS)

    def _weights(self, offers: list[Offer]) -> dict[int, float]:
        weights: dict[int, float] = {}
        for kind, odds in offers:
            factor = self._factors.get(kind, 1.0)
            for token, value in odds.items():
                weights[token] = weights.get(token, 0.0) + factor * value
        return weights
