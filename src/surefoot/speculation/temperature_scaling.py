"""Calibrates a drafter's logits, by learning one factor on them."""

import math

from surefoot.core.draws import Ranking

_LEAST, _MOST = 0.2, 2.0
_PRIOR_INFORMATION = 10.0  # About what as many tokens give.
_KEPT = 0.998  # Of the information, at each token.


class TemperatureScaling:
    """With the noise known, only the drafter's error is left to chance, at any temperature.

    So candidates share their chances by a softmax of their noisy logits times one factor, which is
    the inverse of that error. The factor is a running maximum-likelihood estimate.
    """

    def __init__(self) -> None:
        self._factor = 1.25  # That of a small sibling of the target. A head's is often half of it.
        self._information = _PRIOR_INFORMATION

    def shares(self, ranking: Ranking, temperature: float) -> dict[int, float]:
        """Each candidate's chance, given that one of them is right."""
        power = temperature * self._factor
        pairs = zip(ranking.tokens, ranking.chances, strict=True)
        weights = {token: weight for token, chance in pairs if (weight := chance**power) > 0}
        total = sum(weights.values())
        return {token: weight / total for token, weight in weights.items()}

    def learn(self, shares: dict[int, float], token: int) -> None:
        """One step of Newton's method."""
        if token not in shares:
            return
        logits = {other: math.log(share) / self._factor for other, share in shares.items()}
        mean = sum(shares[other] * logit for other, logit in logits.items())
        variance = sum(shares[other] * (logit - mean) ** 2 for other, logit in logits.items())
        self._information = max(_KEPT * self._information + variance, _PRIOR_INFORMATION)
        step = (logits[token] - mean) / self._information
        self._factor = min(max(self._factor + step, 0.9 * self._factor, _LEAST), _MOST)
