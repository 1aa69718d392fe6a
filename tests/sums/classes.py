import exactmetrics as em

# One class or more for each way of keeping a regression's state. All take (preds, target) and need no argument.
REGRESSION = [
    em.ExplainedVariance,
    em.MeanAbsoluteError,
    em.MeanAbsolutePercentageError,
    em.MeanSquaredError,
    em.NormalizedRootMeanSquaredError,
    em.PearsonCorrCoef,
    em.R2Score,
    em.SpearmanCorrCoef,
]
STRICT = [em.NormalizedRootMeanSquaredError]  # those that refuse (N, 1) for (N,); see tests/catalogue/test_refusals.py
