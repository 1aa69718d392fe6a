"""The one table of all public metrics. Each test in this folder runs over every row."""

from tests.catalogue import (
    classification,
    detection,
    generative,
    image,
    nominal,
    retrieval,
    segmentation,
    sums,
    text,
    wrappers,
)

TABLE = [
    *classification.ROWS,
    *sums.ROWS,
    *retrieval.ROWS,
    *wrappers.ROWS,
    *nominal.ROWS,
    *image.ROWS,
    *generative.ROWS,
    *segmentation.ROWS,
    *text.ROWS,
    *detection.ROWS,
]
