"""`LLM`'s methods for models that embed, classify or score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from surefoot.core.errors import InvalidRequest
from surefoot.core.pooling import Task
from surefoot.frontend.control.adapters import LoRARequest
from surefoot.frontend.pooling.job import Job, Jobs, Result
from surefoot.frontend.pooling.types import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingOutput,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
)
from surefoot.frontend.requests.inputs import PromptType, Request, as_prompts, one_each, request_for
from surefoot.frontend.requests.params import SamplingParams

T = TypeVar("T")
Prompts = PromptType | Sequence[PromptType]
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
Params = PoolingParams | Sequence[PoolingParams] | None


class PoolingMethods(ABC):
    """Each returns an output for each input, in order. If any input is invalid, none runs.

    Their `options` are those of `encode`.
    """

    def embed(
        self, prompts: Prompts, **options: Any
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        outputs = self.encode(prompts, pooling_task="embed", **options)
        return [_with(each, EmbeddingOutput(each.outputs.data.tolist())) for each in outputs]

    def classify(
        self, prompts: Prompts, **options: Any
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        outputs = self.encode(prompts, pooling_task="classify", **options)
        return [_with(each, ClassificationOutput(each.outputs.data.tolist())) for each in outputs]

    def reward(self, prompts: Prompts, **options: Any) -> list[PoolingRequestOutput[PoolingOutput]]:
        """A reward model's scores: a row for each token, or for each step."""
        return self.encode(prompts, pooling_task="token_classify", **options)

    def encode(
        self,
        prompts: Prompts,
        pooling_params: Params = None,
        *,
        pooling_task: Task | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Any of the model's tasks, with tensors as results."""
        inputs = [request_for(each, SamplingParams(), "") for each in as_prompts(prompts)]
        given = one_each("pooling_params", pooling_params, len(inputs))
        params = [_params(each, pooling_task, truncate_prompt_tokens) for each in given]
        results = self._pool(lambda jobs: jobs.pool(inputs, params), use_tqdm, lora_request)
        return [as_output(result, as_tensor(result.data)) for result in results]

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Scores each pair of texts, or one query with each document."""
        queries, documents = as_prompts(data_1), as_prompts(data_2)
        params = _params(pooling_params, None, truncate_prompt_tokens)
        results = self._pool(
            lambda jobs: jobs.score(queries, documents, params, Request("")), use_tqdm, lora_request
        )
        return [as_output(result, ScoringOutput(result.data.item())) for result in results]

    @abstractmethod
    def _pool(
        self, make: Callable[[Jobs], Job], use_tqdm: bool, lora: LoRARequests
    ) -> list[Result]: ...


def as_tensor(data: np.ndarray) -> PoolingOutput:
    import torch

    return PoolingOutput(torch.from_numpy(data))


def as_output(result: Result, outputs: T) -> PoolingRequestOutput[T]:
    requests = result.requests
    cached = sum(request.cached_tokens or 0 for request in requests)
    error = next((str(request.error) for request in requests if request.error), None)
    id = requests[-1].request_id
    return PoolingRequestOutput(id, outputs, result.token_ids, cached, error=error)


def _with(output: PoolingRequestOutput[Any], outputs: T) -> PoolingRequestOutput[T]:
    return replace(output, outputs=outputs)


def _params(given: object, task: Task | None, truncate: int | None) -> PoolingParams:
    params = PoolingParams() if given is None else given
    if not isinstance(params, PoolingParams):
        message = f"pooling_params must be PoolingParams, not {type(params).__name__}."
        raise InvalidRequest(message, "pooling_params")
    limit = params.truncate_prompt_tokens if truncate is None else truncate
    return replace(params, task=task or params.task, truncate_prompt_tokens=limit)
