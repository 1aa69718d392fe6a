"""The steps from stored embeddings or scores to a value for each query.

`table` numbers the job's rows, `relevance` finds each query's positives and exclusions, `placement` shares the search
among the ranks, `strategies` finds the positions of the positives, and `formulas` turns those into values.
`judgments` reads qrels, `ties` and `mistakes` give the warnings, and `named` has the collections of names.

For a run, `pair_file` parses its file in one of the `layouts`, `run_inputs` reads a batch into `packed_ids`, `run_rows`
brings each query to one rank, and `run_ranking` finds the positions that go to the same `formulas`.

For verification, `all_pairs` says which pairs count and which are genuine, and `roc` passes over them.

A *position* is a place in a query's ranking, counted from 1. A *rank* is always a process.
"""
