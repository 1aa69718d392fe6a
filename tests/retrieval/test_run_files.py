"""Runs and qrels as people save them, and what `write_run` writes."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
import pytrec_eval
import torch

import exactmetrics as em
from exactmetrics.retrieval._engine import pair_file

IDS = ["007", "NA", '"quoted"', "it's", "a#b", "#tag", "naïve文", "1e3", "no\xa0break", "label" * 20]
RUN = [("01" if n < 5 else "q#2", each, n / 4 - 1) for n, each in enumerate(IDS)]
QRELS = {query: {d: int(4 * s) for q, d, s in RUN if q == query} for query in ("01", "q#2")}
RUN_TEXT = "".join(f"{q} Q0 {d} {n} {s} mine\n" for n, (q, d, s) in enumerate(RUN))
QRELS_TEXT = "".join(f"{q} 0 {d} {grade}\n" for q, grades in QRELS.items() for d, grade in grades.items())

SAVED = {
    "plain": str.encode,
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "aligned": lambda text: ("  " + text.replace(" ", " \t  ").replace("\n", " \n ")).encode(),
    "mixed": lambda text: text.replace(" Q0", "\tQ0").replace(" 0 ", " 0\t").encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "carriage returns": lambda text: text.replace("\n", "\r").encode(),
    "joined files": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(keepends=True)),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "comments": lambda text: ("# a run\n" + text.replace("\n", "\n#1 Q0 d 1 2 t\n#1 0 d 1\n")).encode(),
    "extra columns": lambda text: text.replace("\n", " 0.5 more\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


@pytest.fixture(params=[1, 2**18], ids=["a line at a time", "all at once"])
def saved(request, tmp_path, monkeypatch):
    """Saves bytes or text. Each block of lines is parsed at once if it can be."""
    monkeypatch.setattr(pair_file, "_BLOCK", request.param)

    def save(content):
        (path := tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def rows(path):
    queries, documents, scores = em.read_run(path)
    assert scores.dtype == torch.float64
    return list(zip(queries.tolist(), documents.tolist(), scores.tolist(), strict=True))


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it(saved, how):
    assert rows(saved(SAVED[how](RUN_TEXT))) == RUN
    qrels = em.read_qrels(str(saved(SAVED[how](QRELS_TEXT))))
    assert qrels == QRELS and {type(grade) for grade in qrels["01"].values()} == {int}


@pytest.mark.parametrize("how", ["plain", "windows", "gzip"])
@pytest.mark.parametrize("indent", [None, 2])
def test_json(saved, how, indent):
    path = saved(SAVED[how](json.dumps(QRELS, indent=indent, ensure_ascii=False)))
    assert em.read_qrels(path) == QRELS
    assert rows(path) == [(q, d, 4 * s) for q, d, s in RUN]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("query-id\tcorpus-id\tscore\nq\tmy doc\t2\nq\t7\t0.5\n", {"my doc": 2, "7": 0.5}),
        ('query-id\tcorpus-id\tscore\nq\t"""Heroes""_(song)"\t1\nq\t"a"\t1\n', {'"Heroes"_(song)': 1, '"a"': 1}),
        ('"Query id"\t"Corpus id"\t"Score"\n"q"\t"a"\t"1"\n"q"\t"b"\t2\n', {"a": 1, "b": 2}),
        ("q\ta\t1\nq\ta\t1.0\n", {"a": 1}),
        ("qid iter docno rel\nq 0 a 1\n", {"a": 1}),
        ("query_id doc_id relevance iteration\nq a 2 0\n", {"a": 2}),
        ("q 0 label 1\nq\tQ0\tmy doc\t-2\n", {"label": 1, "my doc": -2}),
    ],
)
def test_other_layouts_of_qrels(saved, text, expected):
    assert em.read_qrels(saved(text)) == {"q": expected}


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("1\t70\t1\n1\t80\t2\n2\t70\t1\n", [-1, -2, -1]),
        ("1\t70\t9\n1\t80\t2.5\n2\t70\t1\n", [9, 2.5, 1]),
        ("qid pid score\n1 70 1\n1 80 2\n2 70 1\n", [1, 2, 1]),
        ("qid pid rank\n1 70 5\n1 80 2\n2 70 1\n", [-5, -2, -1]),
        ("qid Q0 docno rank score tag\n1 Q0 70 0 inf t\n1 Q0 80 0 -1E-3 t\n2 Q0 70 x +2 t\n", [np.inf, -0.001, 2]),
    ],
)
def test_other_layouts_of_runs(saved, text, scores):
    assert rows(saved(text)) == list(zip("112", ["70", "80", "70"], scores, strict=True))


@pytest.mark.parametrize(
    "options",
    [{"sep": "\t"}, {"sep": "\t", "index": False}, {"sep": " ", "index": False}],
    ids=["index", "tabs", "spaces"],
)
@pytest.mark.parametrize(
    ("read", "header", "names"),
    [
        (em.read_run, "qid docid rank score", "qid docid score"),
        (em.read_run, "query_id Q0 doc_id score rank tag", "query_id doc_id score"),
        (em.read_run, "qid query docid docno rank label score", "qid docno score"),
        (em.read_run, "Score Item-Id User-Id", "User-Id Item-Id Score"),
        (em.read_run, "asked Q0 found rank sim tag", "asked found sim"),
        (em.read_qrels, "qid docid annotator relevance", "qid docid relevance"),
        (em.read_qrels, "query_id doc_id score iteration", "query_id doc_id score"),
        (em.read_qrels, "doc_id query_id score label", "query_id doc_id label"),
    ],
)
def test_a_header_says_where_the_columns_are(saved, read, header, names, options):
    numbers = np.arange(3 * len(header.split())).reshape(3, -1)
    frame = pd.DataFrame(numbers, columns=header.split())
    expected = [(str(q), str(d), value) for q, d, value in frame[names.split()].to_numpy().tolist()]
    frames = [frame]
    if options["sep"] == "\t":  # the other columns may then be empty, or hold spaces
        others = [name for name in frame if name not in names.split()]
        frames += [frame.assign(**dict.fromkeys(others[:1], text)) for text in ("", "two words")]
    for each in frames:
        path = saved(each.to_csv(**options))
        if read is em.read_run:
            assert rows(path) == expected
        else:
            assert read(path) == {q: {d: grade} for q, d, grade in expected}


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (em.read_run, "# note\n\nq Q0 a 1 2 t\nq Q0 b 2 1.\n", "line 4: got 5 fields"),
        (em.read_run, "q Q0 a 1 2 t\nq Q0 b 2 1\nt q Q0 c 3 0 t\n", "line 2: got 5 fields"),
        (em.read_run, "q Q0 a 1 2 t\nq Q0 b 2 0,5 t\n", "line 2: the score '0,5' is not a number"),
        (em.read_run, "q Q0 a 1 2 t\nq Q0 b 2 nan t\n", "line 2: the score 'nan'"),
        (em.read_run, "q Q0 a 1 2 t\nq Q0 my doc 2 1 t\n", "line 2: the rank 'doc'"),
        (em.read_run, "q 0 a 1\n", "line 1: got 4 fields"),
        (em.read_run, "q,Q0,a,1,2,t\n", "line 1: got 1 fields.*tabs or spaces"),
        (em.read_run, "q a 2\nq b 1\n", "ranks or scores"),
        (em.read_run, b"q Q0 a 1 2 t\nq Q0 \xe9 2 1 t\n", "line 2: this is not UTF-8"),
        (em.read_run, RUN_TEXT.encode("utf-16"), "line 1: this is not UTF-8"),
        (em.read_run, gzip.compress(RUN_TEXT.encode())[:-20], "gzip file is damaged"),
        (em.read_run, '{"q": {"a": 1}}\n{"r": {"a": 1}}\n', "line 2: this is not one JSON dict"),
        (em.read_run, '{"q": ["a"]}', "for the query 'q'"),
        (em.read_run, '{"q": {"a": 1, "a": 2}}', "'a' has two values"),
        (em.read_qrels, "q 0 a 1\nq 0 7\n", "line 2: got 3 fields.*as in line 1"),
        (em.read_qrels, "q 0 7\nq 0 a 1\n", "line 2: got 4 fields.*as in line 1"),
        (em.read_qrels, "query-id\tcorpus-id\tscore\n0\t5\t7\t1\n", "line 2: got 4 fields"),
        (em.read_qrels, "qid\tdocid\tlabel\nq\t\t1\n", "line 2: an id is missing"),
        (em.read_qrels, "qid\tdocid\tlabel\tnote\nq\ta\t\t1\n", "line 2: the label '' is not a number"),
        (em.read_qrels, "0\t1\t2\nq\ta\t1\n", "line 1: .*pandas' numbering"),
        (em.read_qrels, "doc_id asked relevance\n7 1 2\n", "line 1: the header does not say"),
        (em.read_run, "qid docid rank ce_score\nq a 1 2.5\n", "line 1: .* holds the scores. Call that one score"),
        (em.read_run, "qid docid label pred\nq a 1 2.5\n", "line 1: .* holds the scores"),
        (em.read_qrels, "qid docid score judgment\nq a 2.5 1\n", "line 1: .* holds the grades"),
        (em.read_qrels, "qid docid rank\nq a 1\n", "line 1: the value 'rank' is not a number"),
        (em.read_run, "asked found rank score\nq a 1 2.5\n", "line 1: the header does not say"),
        (em.read_qrels, "q 0 a yes\n", "line 1: the grade 'yes'"),
        (em.read_qrels, "q 0 a 1\nq 0 b inf\n", "line 2: a grade must be finite"),
        (em.read_qrels, "q 0 a 1\n\nq 1 a 2\n", "line 3: the document 'a' has the grade 2"),
        (em.read_qrels, RUN_TEXT, "line 1: .* is a line of a run"),
        (em.read_qrels, "# nothing\n", "no judgment"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_broken_file_is_refused_with_the_number_of_the_line(saved, read, content, message):
    with pytest.raises(em.InputError, match=message):
        read(saved(content))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["run.txt", "run.txt.gz"])
def test_what_is_written_reads_back_exactly_here_and_in_pytrec_eval(tmp_path, name, dtype):
    rng = np.random.default_rng(0)
    scores = torch.tensor(rng.normal(size=(3, 9)) * 10.0 ** rng.integers(-30, 30, (3, 9))).to(dtype)
    scores[0, :3] = torch.tensor([torch.inf, 0.0, 0.0])
    documents = [[each for each in IDS if "\xa0" not in each]] * 3
    em.write_run(tmp_path / name, torch.tensor([10, 9, 2**62]), documents, scores, tag="mine")
    run = {
        str(q): dict(zip(documents[0], own, strict=True))
        for q, own in zip([10, 9, 2**62], scores.tolist(), strict=True)
    }
    with (gzip.open if name.endswith("gz") else open)(tmp_path / name, "rt", encoding="utf-8") as file:
        lines = file.readlines()
    assert pytrec_eval.parse_run(lines) == run
    assert sorted(rows(tmp_path / name)) == sorted((q, d, s) for q in run for d, s in run[q].items())
    fields = [line.split() for line in lines[:9]]
    assert [(q, int(rank), tag) for q, _, _, rank, _, tag in fields] == [("9", n, "mine") for n in range(1, 10)]
    assert [float(each[4]) for each in fields] == sorted(run["9"].values(), reverse=True)
    assert [each.name for each in tmp_path.iterdir()] == [name]


def test_copies_are_written_once_and_an_empty_run_is_an_empty_file(tmp_path):
    em.write_run(tmp_path / "run", ["q", "q"], ["a", "a"], [1, 1])
    assert (tmp_path / "run").read_text() == "q Q0 a 1 1.0 exactmetrics\n"
    em.write_run(tmp_path / "run", [], [], [])
    assert rows(tmp_path / "run") == []


@pytest.mark.parametrize(
    "change",
    [
        *({"doc_ids": ["a", each]} for each in ("", "a b", "a\tb", "a\n", "a\xa0b", "a\0", "\udc80", "a")),
        *({"query_ids": ["q", each]} for each in ("#q", "\ufeffq", "a b")),
        {"tag": "my run"},
        {"scores": [1.0, float("nan")]},
    ],
    ids=ascii,
)
def test_a_run_that_would_not_read_back_is_refused_and_leaves_the_old_file(tmp_path, change):
    (path := tmp_path / "run").write_text("old")
    with pytest.raises(em.InputError):
        em.write_run(path, **{"query_ids": ["q", "q"], "doc_ids": ["a", "b"], "scores": [2.0, 1.0], **change})
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_the_judgments_of_a_query_may_be_scattered_and_repeated(tmp_path):
    path = tmp_path / "qrels"
    path.write_text(text := "p 0 a 1\nq 0 a 1\nq 0 b 0.5\nq 0 a 1\np 0 b 2\nr 0 a 0\n")
    qrels = em.read_qrels(path)
    assert repr(qrels) == repr({"p": {"a": 1, "b": 2}, "q": {"a": 1, "b": 0.5}, "r": {"a": 0}})
    for more, line in (("r 0 a 1\n", 7), ("s 0 a 1\ns 0 a 2\n", 8), ("p 0 a 3\n", 7)):
        path.write_text(text + more)
        with pytest.raises(em.InputError, match=f"line {line}: the document 'a' has the grade"):
            em.read_qrels(path)
