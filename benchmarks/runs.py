"""A run and its qrels, from the files to the values, beside pytrec_eval and ranx."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import exactmetrics as em
from benchmarks.measure import Case

CORPUS = 8_800_000  # as MS MARCO's passages
TREC_NAMES = ["map", "ndcg_cut_10", "recall_1000", "recip_rank", "P_10"]
RANX_NAMES = ["map", "ndcg@10", "recall@1000", "mrr", "precision@10"]


def files(queries, depth, scale):
    """A folder with both files. Of a query's 30 judged documents, 20 were retrieved.

    No scores are equal, since ranx orders those in another way.
    """
    rng, folder = np.random.default_rng(0), tempfile.TemporaryDirectory()
    with open(Path(folder.name, "run.txt"), "w") as run, open(Path(folder.name, "qrels.txt"), "w") as qrels:
        for query in rng.choice(1_100_000, max(2, int(queries * scale)), replace=False).tolist():
            documents = rng.choice(CORPUS, depth + 10, replace=False)
            scores = np.cumsum(rng.uniform(0.001, 0.03, depth))[::-1]
            ranking = enumerate(zip(documents[:depth].tolist(), scores.tolist(), strict=True), 1)
            run.writelines([f"{query} Q0 {document} {rank} {score:.6f} bm25\n" for rank, (document, score) in ranking])
            judged = [*rng.choice(documents[: depth // 10], 20, replace=False), *documents[depth:]]
            grades = [*rng.integers(4, size=29), 1]
            qrels.writelines(f"{query} 0 {each} {grade}\n" for each, grade in zip(judged, grades, strict=True))
    return (folder,)


def ours(folder):
    metrics = em.RunMetrics(TREC_NAMES, em.read_qrels(Path(folder.name, "qrels.txt")))
    metrics.update(*em.read_run(Path(folder.name, "run.txt")))
    return [float(value) for value in metrics.compute().values()]


def with_pytrec_eval(folder):
    import pytrec_eval

    with open(Path(folder.name, "qrels.txt")) as qrels, open(Path(folder.name, "run.txt")) as run:
        evaluator = pytrec_eval.RelevanceEvaluator(pytrec_eval.parse_qrel(qrels), TREC_NAMES)
        found = evaluator.evaluate(pytrec_eval.parse_run(run)).values()
    return [statistics.fmean(values[name] for values in found) for name in TREC_NAMES]


def with_ranx(folder):
    """The small run that comes before the timed ones has compiled its functions."""
    import ranx

    qrels = ranx.Qrels.from_file(str(Path(folder.name, "qrels.txt")), kind="trec")
    run = ranx.Run.from_file(str(Path(folder.name, "run.txt")), kind="trec")
    return [float(value) for value in ranx.evaluate(qrels, run, RANX_NAMES, save_results_in_run=False).values()]


CASES = {
    "run": Case(
        "five metrics of a run of 7,000 x 1,000, from its file",
        partial(files, 7000, 1000),
        ours,
        {"pytrec_eval": with_pytrec_eval, "ranx": with_ranx},
        target=1,
        tolerance=1e-12,
    )
}
