"""A job's scored images, to choose from. Of each image, only one number stays in memory."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from ap2serve.bulk import selection
from ap2serve.bulk.backlog import identity
from ap2serve.bulk.output import SCORED, Output, folder_for, stored_job
from ap2serve.bulk.selection import Indices
from ap2serve.errors import DataError
from ap2serve.promises.scores import Floats


class Pool:
    def __init__(self, scores: str, excluded: Iterable[str]) -> None:
        folder = folder_for(scores)
        if (job := stored_job(folder)) is None:
            raise DataError(f"{scores} is no output of `ap2 predict --out`: there is no {folder}/_job.json.")
        self.job, self._output, self._where = job, Output(folder, job), scores
        self._folder = self._output.working_folder()
        # A list may come from `ap2 select`, whose names are the rows', or have been made in this folder.
        self._excluded = {identity(path, folder) for path in excluded for folder in ("", self._folder)}

    def choose(self, strategy: str, count: int, seed: int) -> Indices:
        """Places among the scored rows."""
        options = self.job.parsed_options
        if strategy == "diverse" and options.top_k and (options.top_k == 1 or not options.embedding):
            raise DataError(
                f"--top-k has left too little in {self._where} for a diverse choice. Score the images into a new "
                "--out with --embedding and a --top-k above 1, or name another --strategy."
            )
        doubts, offered = [], []
        for rows in self._output.batches(["name", "probabilities", "labels"], SCORED):
            multilabel = not rows["labels"].null_count
            doubts.append(selection.doubts(_matrix(rows["probabilities"]), strategy, multilabel=multilabel))
            names = rows["name"].to_pylist()
            offered.append(
                np.array(
                    [not self._excluded or identity(n, self._folder) not in self._excluded for n in names]
                )
            )
        if not doubts:
            raise DataError(f"{self._where} has no scored images yet. Let `ap2 predict` finish.")
        places = np.flatnonzero(np.concatenate(offered))

        def embeddings(candidates: Indices) -> Floats:
            column = "embedding" if options.embedding else "logit_means"
            points = _matrix(self.rows(places[candidates], [column])[column].combine_chunks())
            # A softmax takes no notice of its logits' mean, so that may be anything.
            return points if options.embedding or multilabel else points - points.mean(1, keepdims=True)

        return places[selection.choose(strategy, np.concatenate(doubts)[places], embeddings, count, seed)]

    def rows(self, places: Indices, columns: list[str]) -> pa.Table:
        ascending, found, start = np.sort(places), [], 0
        for rows in self._output.batches(columns, SCORED):
            first, last = np.searchsorted(ascending, (start, start + len(rows)))
            found.append(rows.take(ascending[first:last] - start))
            start += len(rows)
        return pa.Table.from_batches(found).take(np.searchsorted(ascending, places))


def _matrix(lists: pa.ListArray) -> Floats:
    return np.asarray(lists.flatten()).reshape(len(lists), -1)
