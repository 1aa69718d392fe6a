"""Each of our functions against TorchMetrics' function of that name."""

import importlib
import inspect
import math
import pickle
import typing
import warnings

import pytest
import torch
import torchmetrics.functional as stock_functions

import exactmetrics as em
import exactmetrics.functional as F
from exactmetrics import _mirror
from exactmetrics._nested import leaves
from exactmetrics.core.rows import update_listener
from tests.helpers import assert_close, bits

# These take strings, and are tested in tests/text.
OF_TEXTS = ("bleu_score", "char_error_rate", "chrf_score", "rouge_score", "sacre_bleu_score", "word_error_rate")
NOT_TENSORS = (*OF_TEXTS, "mean_average_precision")  # which exists with torchvision; see tests/detection
STOCK = {
    name: (domain, getattr(module, name))
    for domain in _mirror.domains()
    if hasattr(F, domain)
    for module in [importlib.import_module(f"torchmetrics.functional.{domain}")]
    for name in module.__all__
    if getattr(getattr(F, domain), name) is not getattr(module, name) and name not in NOT_TENSORS
}
TASKS = ("binary", "multiclass", "multilabel")
REQUIRED = {"num_classes": 3, "num_labels": 3, "num_groups": 2, "beta": 2.0, "p": 3.0, "data_range": 2.0}
REQUIRED |= dict.fromkeys(["threshold", "min_precision", "min_recall", "min_sensitivity", "min_specificity"], 0.45)
OTHER = {  # a value of each option that differs from its default
    "threshold": 0.3, "top_k": 2, "ignore_index": -1,
    "thresholds": [0.0, 0.35, 0.8, 1.0], "max_fpr": 0.5, "n_bins": 4,
    "zero_division": 1, "validate_args": False, "fpr_range": (0.1, 0.9), "adaptive_k": True,
    "squared": False, "num_outputs": 3, "multioutput": "raw_values", "adjusted": 2,
    "log_prob": True, "power": 1.5, "keep_sequence_dim": 1, "bias_correction": False,
    "base": 2.0, "dim": (1, 2), "data_range": (0.2, 0.9), "nan_replace_value": 1.0,
}  # fmt: skip


def inputs_of(name, task, rows=24, extra=()):
    generator = torch.Generator().manual_seed(0)
    domain = STOCK[name][0]

    def rand(*shape):
        return torch.rand(*shape, generator=generator, dtype=torch.float64)

    if domain == "regression":
        return rand(rows, 3) + 0.1, rand(rows, 3) + 0.1
    if "structural_similarity" in name:
        return (target := rand(rows, 1, 12, 12)).lerp(rand(rows, 1, 12, 12), 0.3), target
    if domain == "image":
        return rand(rows, 3, 4, 4), rand(rows, 3, 4, 4)
    if domain == "segmentation":  # every class is in every target, or TorchMetrics would weigh it by other images
        return rand(rows, 3, 4, 4), torch.eye(3).long()[torch.arange(rows * 16).view(rows, 4, 4) % 3].movedim(-1, 1)
    if domain == "text":
        return rand(rows, 2, 5), (5 * rand(rows, 2)).long()
    if domain == "nominal":
        return (labels := (3 * rand(rows)).long()), (labels + 1.5 * rand(rows)).long() % 3
    if task == "multiclass":
        return rand(rows, 3, *extra).softmax(1), (3 * rand(rows, *extra)).long()
    shape = (rows, 3, *extra) if task == "multilabel" else (rows, *extra)
    return rand(*shape), rand(*shape).round().long()


def calls_of(name, rows=24):
    """Inputs and options: for each task the defaults, then one other option at a time."""
    parameters = inspect.signature(STOCK[name][1]).parameters
    for task in TASKS if "task" in parameters else [name.partition("_")[0]]:
        needed = {"multiclass": ["num_classes"], "multilabel": ["num_labels"]}.get(task, [])
        options = {"task": task} if "task" in parameters else {"betas": (0.5, 0.5)} if "betas" in parameters else {}
        for key, parameter in list(parameters.items())[2:]:
            if key in REQUIRED and (key in needed or parameter.default is parameter.empty):
                options[key] = REQUIRED[key]
        yield inputs_of(name, task, rows), options
        for key in sorted(parameters.keys() - {"task"}):
            for value in dict.fromkeys(choices(parameters[key].annotation)) or [OTHER.get(key)] * (key in OTHER):
                yield inputs_of(name, task, rows, [4] * (key == "multidim_average")), {**options, key: value}


def choices(annotation):
    """The values that a `Literal` lists, also within an `Optional`."""
    within = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return list(within)
    found = [choice for each in within for choice in choices(each)]
    return found + [None] * (bool(found) and type(None) in within)


def ours_of(name):
    return getattr(getattr(F, STOCK[name][0]), name)


def shapes(value):
    return [tuple(leaf.shape) for _, leaf in leaves(value)]


def requiring_grad(value):
    return [leaf.requires_grad for _, leaf in leaves(value)]


def stock_value(name, inputs, options):
    """None if TorchMetrics refuses the call."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return STOCK[name][1](*inputs, **options)
        except (ValueError, RuntimeError, IndexError, TypeError, AssertionError):
            return None


def test_every_released_class_has_its_function():
    assert len(STOCK) >= 133
    assert F.total_variation is stock_functions.total_variation
    assert F.text.match_error_rate is stock_functions.text.match_error_rate
    assert F.perplexity is F.text.perplexity


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.filterwarnings("ignore:.*`reduction=.* effect")
def test_signature_values_and_gradients(name):
    ours, stock = ours_of(name), STOCK[name][1]
    assert ours is not stock and pickle.loads(pickle.dumps(ours)) is ours and ours.__name__ == name
    assert inspect.signature(ours) == inspect.signature(stock) and ours.__doc__ != stock.__doc__
    compared = 0
    # From 17 points on, the stock LogAUC depends on an unstable sort.
    for (preds, *rest), options in calls_of(name, rows=14 if "logauc" in name else 24):
        preds.requires_grad_(preds.is_floating_point())
        if (expected := stock_value(name, (preds, *rest), options)) is None:
            continue
        value, compared = ours(preds, *rest, **options), compared + 1
        plain = ours(preds.detach(), *rest, **options)
        assert bits(value) == bits(plain) and shapes(value) == shapes(expected), options
        with torch.no_grad():
            assert_close(plain, stock_value(name, (preds.detach(), *rest), options), 1e-5)
        assert requiring_grad(value) == requiring_grad(expected), options
        if any(requiring_grad(expected)):
            found, wanted = (torch.autograd.grad(each.sum(), preds) for each in (value, expected))
            assert bits(found) == bits(wanted)
    assert compared


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", STOCK)
def test_shapes_of_small_inputs(name):
    ours = ours_of(name)
    cuts = [lambda x: x[:0], lambda x: x[:1], lambda x: x[0]]
    cuts += [lambda x: x[:, 0], lambda x: x[:, :1], lambda x: x[0, 0]] if STOCK[name][0] == "regression" else []
    for inputs, options in calls_of(name, rows=2):
        if options.keys() & {"validate_args", "num_outputs"} or options.get("multidim_average") == "samplewise":
            continue  # TorchMetrics takes inputs of a wrong shape, or drops the axis of a single sample
        if "task" in options and options.keys() - REQUIRED.keys() - {"task"}:
            continue  # the function of that task gets these
        for cut in cuts:
            small = [cut(each) for each in inputs]
            if (expected := stock_value(name, small, options)) is not None:
                assert shapes(ours(*small, **options)) == shapes(expected), (small, options)


@pytest.mark.parametrize("name", STOCK)
def test_refusals(name):
    ours = ours_of(name)
    (preds, target), options = next(call for call in calls_of(name) if stock_value(name, *call) is not None)
    with pytest.raises(em.InputError):
        ours(preds, target[:-1], **options)
    for key, parameter in inspect.signature(ours).parameters.items():
        wrong = {**options, key: "nonsense"}
        if choices(parameter.annotation) and stock_value(name, (preds, target), wrong) is None:
            with pytest.raises(em.InputError, match="nonsense"):
                ours(preds, target, **wrong)


def test_the_top_level_has_the_signatures_of_the_stock_one():
    for name in STOCK.keys() & set(stock_functions.__all__):
        ours, stock = (inspect.signature(getattr(each, name)).parameters.values() for each in (F, stock_functions))
        assert [(each.name, each.default) for each in ours] == [(each.name, each.default) for each in stock]
        assert pickle.loads(pickle.dumps(getattr(F, name))) is getattr(F, name)


@pytest.mark.parametrize("name", [name for name in STOCK if STOCK[name][0] == "nominal"])
def test_nominal_functions_find_the_classes(name):
    ours, (preds, target) = ours_of(name), inputs_of(name, None)
    value = ours(preds, target)
    assert value > 0
    assert ours(10**12 * preds - 1, target + 5.0) == ours(torch.eye(3)[preds], target[:, None]) == value
    holed = preds.float().index_fill(0, torch.tensor([0, 1]), math.nan)
    assert ours(holed, target, nan_strategy="drop") == ours(preds[2:], target[2:])
    assert ours(holed, target, nan_replace_value=7) == ours(holed.nan_to_num(3), target)
    with pytest.raises(em.InputError, match="must hold whole numbers"):
        ours(preds / 2, target)


@pytest.mark.parametrize("dim", [0, -4, 1, (), (0, 2), (2, 3), [1, 2, 3], (0, 1, 2, 3)])
@pytest.mark.parametrize("reduction", ["none", "sum", "elementwise_mean"])
def test_the_peak_signal_noise_ratio_over_any_axes(dim, reduction):
    name, options = "peak_signal_noise_ratio", {"data_range": 1.0, "dim": dim, "reduction": reduction}
    for rows in (1, 2):
        inputs = inputs_of(name, None, rows)
        assert_close(ours_of(name)(*inputs, **options), stock_value(name, inputs, options), 1e-6)


def test_shapes_of_one_entry_stay():
    assert F.accuracy(torch.ones(1, 4), torch.ones(1, 4).long(), "binary", multidim_average="samplewise").shape == (1,)
    assert F.precision_recall_curve(torch.ones(2), torch.tensor([0, 1]), "binary")[2].shape == (1,)
    assert F.pearson_corrcoef([1.0, 2.0, 4.0], [1.0, 3.0, 2.0]).shape == ()
    assert F.confusion_matrix(torch.zeros(0), torch.zeros(0).long(), "binary").tolist() == [[0, 0], [0, 0]]


def test_a_loss_over_no_rows_can_be_backpropagated():
    preds = torch.ones(3, requires_grad=True)
    F.mean_squared_error(preds[:0], torch.ones(0)).backward()
    assert not preds.grad.any()


def test_it_is_exact_and_keeps_nothing():
    preds, target = torch.tensor([1e9 + 1, 1e9 + 2, 1e9 + 4]).double(), torch.zeros(3)
    for _ in range(2):
        assert F.r2_score([1e9 + 1, 1e9 + 2, 1e9 + 4], [1e9 + 1, 1e9 + 2, 1e9 + 3]) == 0.5
        with torch.autocast("cpu"):
            assert bits(F.mean_squared_error(preds, target)) == bits(em.MeanSquaredError()(preds, target))
        with pytest.raises(em.InputError, match="NaN"):
            F.auroc([math.nan, 0.5], [0, 1], "binary")


def test_it_is_neither_collective_nor_heard_by_lightning():
    def run(rank):
        listening = update_listener.set(lambda *args: pytest.fail("the callback was told"))
        values = [F.mean_absolute_error([rank], [0.0]).item() for _ in range(rank)]
        update_listener.reset(listening)
        return values

    assert em.testing.simulate(3, run) == [[], [1], [2, 2]]


def test_warnings_and_errors():
    with pytest.warns(UserWarning, match="no positives") as caught:
        assert F.auroc([0.2, 0.7], [0, 0], "binary") == 0
    assert caught[0].filename == __file__
    preds, target = torch.tensor([0.1, 0.9] * 500 + [1.02]), torch.tensor([0, 1] * 500 + [1])
    with pytest.warns(UserWarning, match="Only the class takes `from_logits`: call BinaryAccuracy"):
        F.accuracy(preds, target, task="binary")
    assert em.BinaryAccuracy(from_logits=False)(preds.clamp(0, 1), target) == 1
    with pytest.raises(ValueError, match="at least two samples"):
        F.r2_score([1.0], [1.0])
    with pytest.raises(ValueError, match="needs `num_classes`"):
        F.accuracy(target, target, "multiclass")
    with pytest.raises(em.InputError, match="Only the class takes `mask`"):
        F.tweedie_deviance_score([-1.0], [1.0], power=1)
    with pytest.raises(em.InputError, match="auroc has no value for inputs without rows"):
        F.auroc(preds[:0], target[:0], "binary")
    with pytest.raises(TypeError, match="threshold"):
        F.accuracy(preds, target, "binary", treshold=0.5)
    with pytest.raises(TypeError, match="missing a required argument: 'task'"):
        F.accuracy(preds, target)
    with pytest.raises(TypeError, match="multiple values"):
        F.accuracy(preds, target, "binary", task="binary")
