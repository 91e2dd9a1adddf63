"""Inputs so small that Ray Data's processes would take longer to start than the work takes in this one.

Ray is imported only where it is called, since a small scoring job does without it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow

from branchwise.cluster.session import is_in_the_background
from branchwise_pipelines.cluster.chunks import IsDone, list_chunks
from branchwise_pipelines.tables.files import DataFile
from branchwise_pipelines.tables.inputs import Input

# Of the files, and again of their rows as JSON: some 15,000 short texts.
MAX_BYTES = 2 * 2**20
# Beside an endpoint, more processes would find no free core.
MAX_BACKGROUND_BYTES = 200 * 2**20


@dataclass(frozen=True)
class SmallData:
    """Blocks in this process, with the methods of a Ray data set that ingest calls."""

    blocks: list[pyarrow.Table]

    def map_batches(self, function: Callable[[pyarrow.Table], Any], **_: Any) -> "SmallData":
        blocks: list[pyarrow.Table] = []
        for result in map(function, self.blocks):
            blocks += [result] if isinstance(result, pyarrow.Table) else result
        return SmallData(blocks)

    def materialize(self) -> Self:
        return self

    def count(self) -> int:
        return sum(map(len, self.blocks))

    def select_columns(self, columns: list[str]) -> "SmallData":
        return self.map_batches(lambda block: block.select(columns))

    def iter_batches(self, **_: Any) -> Iterator[pyarrow.Table]:
        return iter(self.blocks)

    def to_arrow_refs(self) -> list[Any]:
        import ray

        return list(map(ray.put, self.blocks))


def read_if_small(
    inputs: Sequence[Input], chosen: Sequence[int], max_rows: int, is_done: IsDone | None = None
) -> SmallData | None:
    """Returns the chosen inputs' chunks, as `read_chunks` would, if they are small files on this disk."""
    origins = [inputs[index].origin for index in chosen]
    files = [file for file in origins if isinstance(file, DataFile) and file.filesystem.type_name == "local"]
    limit = MAX_BACKGROUND_BYTES if is_in_the_background() else MAX_BYTES
    if len(files) < len(origins) or sum(Path(file.path).stat().st_size for file in files) > limit:
        return None
    chunks = []
    size = 0
    for chunk in list_chunks(inputs, chosen, max_rows, is_done):
        chunks.append(chunk)
        size += chunk["rows"].nbytes
        if size > limit:  # the files were compressed
            return None
    return SmallData([pyarrow.concat_tables(chunks)] if chunks else [])


def combine(function: Callable[..., Any], datasets: Sequence[Any], columns: list[str]) -> Any:
    """Returns Ray's reference to `function(*blocks)`, where the blocks are those columns of all the data."""
    import ray

    narrow = [data.select_columns(columns) for data in datasets]
    if all(isinstance(data, SmallData) for data in narrow):
        return ray.put(function(*(block for data in narrow for block in data.blocks)))
    return ray.remote(function).remote(*(ref for data in narrow for ref in data.to_arrow_refs()))
