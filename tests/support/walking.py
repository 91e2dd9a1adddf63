"""An independent account of the tree mask."""

import torch


def visibility_by_walking(segments, past, pack, window):
    """Who sees whom, from the parent pointers alone."""
    columns, column = {}, 0
    for segment in past:
        columns[segment.key], column = column, column + len(segment.tokens)
    column = pack.num_past
    for segment in segments:
        columns[segment.key], column = column, column + len(segment.tokens)
    visible = torch.zeros(len(pack.tokens_T), len(pack.positions_S), dtype=torch.bool)
    visible[:, pack.num_past :] = torch.eye(len(pack.tokens_T), dtype=torch.bool)
    for segment in segments:
        path = [
            columns[s.key] + offset for s in list(segment.lineage())[::-1] for offset in range(len(s.tokens))
        ]
        for position in range(segment.depth, segment.end):
            visible[path[position] - pack.num_past, path[: position + 1][-(window or position + 1) :]] = True
    return visible
