"""Turns what proposers claim into chances, by how their claims have fared."""

from collections.abc import Mapping

# A kind of evidence, and the odds that it gives each token against "something that nobody offered".
Offer = tuple[str, Mapping[int, float]]

_PRIOR_WINS = 2.0  # How many wins a proposer's word is worth before any is seen.
_MEMORY = 150.0  # In wins.


class Calibrator:
    """A factor on each kind's odds.

    A token's weight is the sum of its scaled odds, and its chance is its weight over one plus all
    weights. So offers that agree add up, and a strong offer crowds out weak ones. The factors are
    running maximum-likelihood estimates: wins over the wins that were due at face value.
    """

    def __init__(self, prior: float = 1.0) -> None:
        self._prior = prior  # The factor of a kind that has no record.
        self._factors: dict[str, float] = {}
        self._records: dict[str, tuple[float, float, float]] = {}  # Wins, dues and age.

    def chances(self, offers: list[Offer]) -> list[tuple[int, float]]:
        weights = self._weights(offers)
        total = 1 + sum(weights.values())
        return [(token, weight / total) for token, weight in weights.items()]

    def learn(self, offers: list[Offer], token: int) -> None:
        weights = self._weights(offers)
        total = 1 + sum(weights.values())
        for kind, odds in offers:
            factor = self._factors.get(kind, self._prior)
            won = factor * odds[token] / weights[token] if odds.get(token) else 0.0
            due = sum(odds.values()) / total
            wins, dues, age = self._records.get(kind) or (_PRIOR_WINS, _PRIOR_WINS / factor, 0.0)
            # Dues were reckoned with the factors of their day, so the first ones must fade fast.
            news = max(won, factor * due)
            kept = 1 - news / min(4 * _PRIOR_WINS + age / 4, _MEMORY)
            wins, dues = kept * wins + won, kept * dues + due
            self._records[kind] = wins, dues, age + news
            self._factors[kind] = wins / dues

    def _weights(self, offers: list[Offer]) -> dict[int, float]:
        weights: dict[int, float] = {}
        for kind, odds in offers:
            factor = self._factors.get(kind, self._prior)
            for token, value in odds.items():
                weights[token] = weights.get(token, 0.0) + factor * value
        return weights
