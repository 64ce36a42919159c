"""Text as a stream delivers it."""

from itertools import pairwise


def cut(text, cuts):
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
