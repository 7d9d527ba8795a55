"""A cache of keys and values, as tensors: a tuple with a (key, value) pair for each layer.

The caches are those of transformers, known by their attributes. Of an encoder-decoder cache, the pairs are the
decoder's own. Those of the encoder follow from its output, and are computed at each call.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_fx.compat import sizes
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError

Pairs = tuple[tuple[Tensor, Tensor], ...]

_GROWING = "DynamicLayer"
_WINDOWED = "DynamicSlidingWindowLayer"  # it is kept whole, since its position is no tensor. The mask has the window.
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids", "cache_position")


def is_cache(value: object) -> bool:
    """Whether `value` is a cache of keys and values, of any kind."""
    own = getattr(value, "self_attention_cache", value)
    return hasattr(own, "get_seq_length") and isinstance(getattr(own, "layers", None), list)


def place_in(batch: Batch) -> int | str | None:
    """The position or the keyword of the argument that is a cache."""
    places: list[tuple[int | str, object]] = [*enumerate(batch.args), *batch.kwargs.items()]
    return next((place for place, argument in places if is_cache(argument)), None)


def pairs_of(cache: Any) -> Pairs:
    """The tensors that `cache` holds. There are none if it is still empty."""
    layers = getattr(cache, "self_attention_cache", cache).layers
    for kind in {type(layer).__name__ for layer in layers} - {_GROWING, _WINDOWED}:
        raise AmpFxError(
            f"A plain graph cannot hold a cache with a {kind}, whose state is more than keys and values. "
            "Pass a DynamicCache, or use_cache=False."
        )
    return tuple((layer.keys, layer.values) for layer in layers if layer.keys is not None)


def holding(like: Any, pairs: Any) -> object:
    """A new cache of the same kind, with these tensors."""
    cache = copy.copy(like)
    if hasattr(like, "self_attention_cache"):
        cache.self_attention_cache = holding(like.self_attention_cache, pairs)
        cache.cross_attention_cache = holding(like.self_attention_cache, ())
        cache.is_updated = dict.fromkeys(like.is_updated, False)
        return cache
    cache.layers = [next(cls for cls in type(layer).__mro__ if cls.__name__ == _GROWING)() for layer in like.layers]
    for layer, (key, value) in zip(cache.layers, pairs, strict=False):
        for tensor, dim in itertools.product((key, value), (0, -2)):  # or a tracer would have a symbol for each
            sizes.require_equal(tensor.shape[dim], pairs[0][0].shape[dim])
        layer.lazy_initialization(key, value)
        layer.keys, layer.values = key, value
    return cache


class Decoding:
    """An example with a cache, which can be given other lengths. Its arguments are all in `named`."""

    def __init__(self, example: Batch, names: list[str], run: Callable[[Batch], object]) -> None:
        place = place_in(example)
        self._names = [*names[: len(example.args)], *example.kwargs]
        self._count, self.named = (
            len(example.args),
            dict(zip(self._names, (*example.args, *example.kwargs.values()), strict=True)),
        )
        self.name = names[place] if isinstance(place, int) else str(place)
        self.like = self.named[self.name]
        self.is_empty = not pairs_of(self.like)
        if self.is_empty:  # only a call can tell the shapes and dtypes
            filled = example.deep_copy()
            run(filled)
            self.like = (filled.args if isinstance(place, int) else filled.kwargs)[place]  # type: ignore[index]
        self._prefix = "decoder_" if any(name.startswith("decoder_") for name in self._names) else ""
        self.per_token = [
            name
            for name in self._names
            if name.removeprefix("decoder_") in _PER_TOKEN
            and name.startswith(self._prefix)
            and self.named[name] is not None
        ]
        self.mask = f"{self._prefix}attention_mask"

    @property
    def lengths(self) -> tuple[int, int]:
        """How many tokens the example has in its cache, and how many new ones."""
        new = (self.named[name].shape[1] for name in self.per_token if self.named[name].dim() > 1)  # type: ignore[attr-defined]
        return 0 if self.is_empty else pairs_of(self.like)[0][0].shape[-2], next(new, 1)

    def example(self, past: int, new: int) -> Batch:
        """The example at these lengths, with its cache as pairs."""
        named: dict[str, Any] = dict(self.named)
        named[self.name] = tuple(tuple(resized(tensor, -2, past) for tensor in pair) for pair in pairs_of(self.like))
        named |= {name: resized(named[name], min(named[name].dim() - 1, 1), new) for name in self.per_token}
        if isinstance(mask := named.get(self.mask), Tensor) and mask.dim() == 2 and mask.shape[1] != past + new:
            named[self.mask] = mask.new_ones(len(mask), past + new)
        values = list(named.values())
        return Batch(
            tuple(values[: self._count]), dict(zip(self._names[self._count :], values[self._count :], strict=True))
        )

    def with_cache(self, batch: Batch) -> Batch:
        """`batch` as the model takes it, with a cache in place of its pairs."""
        if self.name in batch.kwargs:
            return Batch(batch.args, batch.kwargs | {self.name: holding(self.like, batch.kwargs[self.name])})
        place = self._names.index(self.name)
        return Batch(
            (*batch.args[:place], holding(self.like, batch.args[place]), *batch.args[place + 1 :]), batch.kwargs
        )


def resized(tensor: Tensor, dim: int, size: int) -> Tensor:
    """`tensor`, cut or repeated to this size."""
    if not tensor.shape[dim]:
        tensor = tensor.sum(dim, keepdim=True)
    return tensor.detach().index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
