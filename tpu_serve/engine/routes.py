"""Remembers which experts each cached token went through. It is kept by page, so the prefix cache covers it too."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, Int16

from tpu_serve.runner.batch import Work
from tpu_serve.runner.plan import Plan


class RouteLog:
    def __init__(self, plan: Plan) -> None:
        self._page_size, layers = plan.cache_size.block_size, plan.stages[0].weights.expert_layers
        self._routes = np.zeros((plan.cache_size.tokens, layers, plan.family.rows_per_token), np.int16)

    def record(self, works: Sequence[Work], routes: Int[np.ndarray, "layers tokens top_k"]) -> None:
        """Steps must come in the order in which they ran, as they reuse pages."""
        rows = np.concatenate([self._rows(work, work.start, work.start + len(work.tokens)) for work in works])
        self._routes[rows] = routes[:, : len(rows)].swapaxes(0, 1)

    def read(self, last: Work, tokens: int) -> Int16[np.ndarray, "tokens layers top_k"]:
        return self._routes[self._rows(last, 0, tokens)]

    def _rows(self, work: Work, start: int, end: int) -> Int[np.ndarray, " tokens"]:
        page, offset = np.divmod(np.arange(start, end), self._page_size)
        return np.array(work.pages, int)[page] * self._page_size + offset
