"""The shapes of torch's tensors and NumPy's arrays. Their data is never read."""

from __future__ import annotations

import math

from hangscope.memory.objects import Interpreter

_TENSOR_WORDS, _INLINE_SIZES = 28, 5  # of a c10::TensorImpl
_MOST_DIMENSIONS = 32


def array_shape(python: Interpreter, array: int) -> list[int] | None:
    count, sizes = python.memory.words(array + 24, 2)
    count &= 0xFFFFFFFF
    if count > _MOST_DIMENSIONS:
        return None
    return list(python.memory.words(sizes, count)) if count else []


def tensor_shape(python: Interpreter, tensor: int) -> list[int] | None:
    """Return a tensor's sizes, or None unless they fit its count of elements."""
    words, at = _implementation(python, tensor)
    if not words or (count := words[at]) > _MOST_DIMENSIONS:
        return None
    is_inline = count <= _INLINE_SIZES
    sizes = words[at + 1 :][:count] if is_inline else python.memory.words(words[at + 1], count)
    return list(sizes) if math.prod(sizes) == words[at + 2 * _INLINE_SIZES + 2] else None


def has_gradient(python: Interpreter, parameter: int) -> bool:
    """Whether the parameter's record for autograd leads to another tensor of its sizes."""
    words, at = _implementation(python, parameter)
    read = python.memory.words_or_none
    fields = (field for pointer in words[2 : max(at - 1, 0)] for field in read(pointer, 8))
    return any(
        other != words and other[:1] == words[:1] and other[at : at + 2] == words[at : at + 2]
        for other in (read(field, _TENSOR_WORDS) for field in fields)
    )


def _implementation(python: Interpreter, tensor: int) -> tuple[tuple[int, ...], int]:
    """Return the words of a tensor's C++ object, and the index of its number of dimensions.

    That follows the pointer back to the Python object, in torch 2.0 to 2.16.
    """
    for pointer in python.memory.words(tensor + 16, 2):
        words = python.memory.words_or_none(pointer, _TENSOR_WORDS)
        for index, word in enumerate(words[: _TENSOR_WORDS - 2 * _INLINE_SIZES - 3]):
            if word & ~1 == tensor:
                return words, index + 1
    return (), 0
