"""Colours for the rows of a pattern, such that rows with a column in common differ."""

from __future__ import annotations

import numpy as np

from ferrule.scipy.sparse.patterns import Pattern

_MOST_CONFLICTS = 5_000_000  # for the slower search, which then takes about a second


def colours_of(pattern: Pattern) -> np.ndarray:
    """They count from 0, and an empty row has -1."""
    colours, counts = _in_order(pattern), np.bincount(pattern.columns)
    if colours.max(initial=-1) < counts.max(initial=0) or counts @ counts > _MOST_CONFLICTS:
        return colours
    return min(colours, _by_saturation(pattern), key=np.max)


def _in_order(pattern: Pattern) -> np.ndarray:
    """For each row, the first colour that no earlier row with a column in common has."""
    indices, indptr, _ = pattern.compressed
    colours = np.full(pattern.shape[0], -1)
    taken = [0] * pattern.shape[1]  # in each column, a bit for each colour
    starts = indptr.tolist()
    for row in np.flatnonzero(np.diff(indptr)).tolist():
        columns, used = indices[starts[row] : starts[row + 1]].tolist(), 0
        for column in columns:
            used |= taken[column]
        bit = ~used & (used + 1)
        for column in columns:
            taken[column] |= bit
        colours[row] = bit.bit_length() - 1
    return colours


def _by_saturation(pattern: Pattern) -> np.ndarray:
    """Brélaz's DSATUR (1979): the next row is one to which the most colours are barred.

    It finds the 5 colours of a five-point stencil, where the rows' own order takes 7.
    """
    ones = pattern.filled(np.ones(len(pattern), bool))
    conflicts = (ones @ ones.T).tocsr().sorted_indices()
    starts, degrees = conflicts.indptr.tolist(), np.diff(conflicts.indptr)
    colours = [-1] * len(degrees)
    barred = [0] * len(degrees)  # a bit for each colour; all of them once a row has its own
    # By the number of colours barred. A row stays in the stacks that it has left.
    stacks = [np.argsort(degrees, kind="stable")[(degrees == 0).sum() :].tolist()]
    top = 0
    while top >= 0:
        if not stacks[top]:
            top -= 1
        elif colours[row := stacks[top].pop()] < 0:
            bit = ~barred[row] & (barred[row] + 1)
            colours[row], barred[row] = bit.bit_length() - 1, -1
            if len(stacks) == bit.bit_length():
                stacks.append([])
            for other in conflicts.indices[starts[row] : starts[row + 1]].tolist():
                if not barred[other] & bit:
                    barred[other] |= bit
                    stacks[count := barred[other].bit_count()].append(other)
                    top = max(top, count)
    return np.array(colours)
