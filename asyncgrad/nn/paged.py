"""The keys and values of earlier tokens, as a decoder sees them during one step."""

from collections.abc import Sequence

from asyncgrad.functional import concatenate, packed_attention, scatter
from asyncgrad.tensor import Tensor

PAGE = 16  # Tokens.


class KVCache:
    """Every sequence keeps its keys and values in pages of shared pools, two pools for each layer.

    `slots` says where each new token goes. `pages` lists the pages of the step's sequences one after
    another, and `ranges` the part of that list, in tokens, which each new token sees.
    """

    def __init__(self, pools: Sequence[Tensor], slots: Tensor, pages: Tensor, ranges: Tensor) -> None:
        self.pools = list(pools)  # Each is (slots, kv_heads, head_dim).
        self._slots, self._pages, self._ranges = slots, pages, ranges

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        window: int | None = None,
    ) -> Tensor:
        """Keep the new keys and values, and attend causally. All three are (tokens, heads, head_dim).

        With a `window`, a token sees only that many of the latest tokens, itself included.
        """
        ranges = self._ranges
        if window:
            ranges = concatenate([ranges[:, :1].maximum(ranges[:, 1:] - window), ranges[:, 1:]], 1)
        keys, values = self._extended(2 * layer, k), self._extended(2 * layer + 1, v)
        return packed_attention(q, keys, values, ranges, scale=scale)

    def _extended(self, place: int, new: Tensor) -> Tensor:
        pool = self.pools[place] = scatter(self.pools[place], self._slots, new)
        return pool.reshape(-1, PAGE, *pool.shape[1:])[self._pages].reshape(-1, *pool.shape[1:])
