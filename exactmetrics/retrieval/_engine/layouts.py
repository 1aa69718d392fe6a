"""Which columns of a run or of qrels hold the query, the document and the number."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# What a header may call them, in lower case and without punctuation. Of several in one header, the first here counts:
# PyTerrier has the texts in `query`, and its own numbering in `docid`.
_QUERIES = "qid", "queryid", "questionid", "topicid", "userid", "topic", "query", "question", "user"
_DOCUMENTS = "docno", "docid", "documentid", "corpusid", "passageid", "itemid", "pid", "document", "doc", "item"
_SCORES, _GRADES = ("score", "sim", "similarity"), ("relevance", "rel", "grade", "label")
_UNUSED = "q0", "iter", "iteration", "tag"


class Layout(NamedTuple):
    """The fields of a line, and the places of three of them."""

    fields: tuple[str, ...]
    query: int
    document: int
    value: int


TREC_RUN = Layout(("query", "Q0", "document", "rank", "score", "tag"), 0, 2, 4)
TREC_QRELS = Layout(("query", "iteration", "document", "grade"), 0, 2, 3)
SHORT = Layout(("query", "document", "value"), 0, 1, 2)

# The names of the numbers, and those that will do if no other column could hold them: BEIR calls its grades `score`.
_VALUES = {TREC_RUN: (_SCORES, ("rank", *_GRADES)), TREC_QRELS: (_GRADES, _SCORES)}


def from_header(words: Sequence[str], trec: Layout) -> Layout | None:
    """The layout that a header names, with its words as the fields; None if no word names the numbers.

    Ids under names that are not known must stand where `trec` or `SHORT` has them. An ambiguous header is a ValueError.
    """
    names, (proper, others) = tuple(re.sub(r"[\W_]", "", word.lower()) for word in words), _VALUES[trec]
    query, document, value = (
        next((names.index(name) for name in known if name in names), None)
        for known in (_QUERIES, _DOCUMENTS, proper + others)
    )
    if value is None:
        return None
    if names[value] in others and sum(name not in _UNUSED for name in names) > len(SHORT.fields):
        raise ValueError(
            f"the header does not say which column holds the {trec.fields[trec.value]}s. Call that one {proper[0]}, or "
            f"keep only the ids and {words[value]}."
        )
    if query is not None and document is not None:
        return Layout(names, query, document, value)
    for usual in (trec, SHORT):
        if value == usual.value and query in (None, usual.query) and document in (None, usual.document):
            return usual._replace(fields=names)
    raise ValueError("the header does not say which columns hold the ids. Call them query_id and doc_id.")
