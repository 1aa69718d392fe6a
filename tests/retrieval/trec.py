"""pytrec_eval, as the reference for runs."""

import statistics

import pytrec_eval


def per_query(names, qrels, queries, documents, scores, level=1):
    """By query id as a string, the value of each of trec_eval's names."""
    run = {}
    for query, document, score in zip(queries, documents, scores, strict=True):
        run.setdefault(str(query), {})[str(document)] = float(score)
    judged = {str(query): {str(each): grade for each, grade in grades.items()} for query, grades in qrels.items()}
    return pytrec_eval.RelevanceEvaluator(judged, names, relevance_level=level).evaluate(run)


def means(names, *run, **options):
    found = per_query(names, *run, **options).values()
    return {name: statistics.fmean(values[name] for values in found) for name in names}
