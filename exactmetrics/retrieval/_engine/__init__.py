"""The steps from stored embeddings to a value for each query.

`table` numbers the job's rows, `relevance` finds each query's positives and exclusions, `placement` shares the search
among the ranks, `strategies` finds the positions of the positives, and `formulas` turns those into values.

A *position* is a place in a query's ranking, counted from 1. A *rank* is always a process.
"""
