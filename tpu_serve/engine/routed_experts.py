"""Records which experts each token was routed to, for `enable_return_routed_experts`.

The record is indexed by KV cache block, as keys and values are, so it also covers the tokens of a prefix cache hit.
"""

from array import array
from collections import deque
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, Int16

from tpu_serve.engine.request import Completion
from tpu_serve.runner.plan import Plan
from tpu_serve.scheduling.cache_manager import CacheManager
from tpu_serve.scheduling.sequence import Chunk


class RoutedExpertsLog:
    def __init__(self, plan: Plan, manager: CacheManager) -> None:
        """`manager` must be that of a cache which keeps every token."""
        top_k = plan.stages[0].weights.experts_per_token
        self._manager, self._block_size = manager, plan.cache_size.block_size
        self._routes = np.zeros((plan.cache_size.tokens, len(top_k), top_k[0]), np.int16)
        self._in_flight: deque[dict[Completion, array[int]]] = deque()  # each step's sequences, with their blocks
        self._committed: dict[Completion, array[int]] = {}

    def launch(self, chunks: Sequence[Chunk[Completion]]) -> None:
        """Notes a step's blocks, since a sequence may be preempted before the step is committed."""
        self._in_flight.append({chunk.sequence: self._manager.blocks_of(chunk.sequence) for chunk in chunks})

    def commit(self, chunks: Sequence[Chunk[Completion]], routes: Int[np.ndarray, "layers tokens top_k"]) -> None:
        """Records the oldest step in flight."""
        self._committed = self._in_flight.popleft()
        rows = np.concatenate(
            [self._rows(sequence, start, end + len(draft)) for sequence, start, end, _, _, draft in chunks]
        )
        self._routes[rows] = routes[:, : len(rows)].swapaxes(0, 1)

    def read(self, completion: Completion) -> Int16[np.ndarray, "tokens layers top_k"]:
        """Returns the routes of a completion that the step just committed has finished. Its last token has none."""
        return self._routes[self._rows(completion, 0, len(completion.tokens) - 1)]

    def _rows(self, completion: Completion, start: int, end: int) -> Int[np.ndarray, " tokens"]:
        index, offset = np.divmod(np.arange(start, end), self._block_size)
        return np.array(self._committed[completion], int)[index] * self._block_size + offset
