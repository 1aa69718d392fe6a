"""Every compiled function gives its reference's bits at every level, and survives wrong arguments.

The inputs are those of `CASES` in test_versions.py. Tests marked `extension` also run under the sanitizers.
"""

import contextlib
import copy
import functools
import types

import numpy as np
import pytest
import torch

from exactmetrics.kernels import dispatch, extension
from exactmetrics.kernels.dispatch import KERNELS
from tests.kernels.test_versions import CASES, copies, raw

pytestmark = pytest.mark.extension

COMPILED = sorted(name for name, kernel in KERNELS.items() if kernel.compiled)
EXPORTED = sorted(name for name in dir(extension.functions) if not name.startswith("_"))


def test_the_extension_loaded():
    assert extension.LEVELS, "This machine has a compiler. See what `python setup.py build_ext --inplace` says."


def test_a_build_of_other_sources_is_not_used(monkeypatch):
    assert extension._load() is extension.functions
    monkeypatch.setattr(extension.functions, "_SOURCES", extension.functions._SOURCES + 1)
    assert extension._load() is None


@pytest.mark.parametrize("name", COMPILED)
def test_a_compiled_version_gives_the_bits_of_its_reference(name):
    kernel, case, compared = KERNELS[name], CASES[name], 0
    for arguments in case.arguments():
        with extension.using(None):
            expected = case.read(kernel.reference(*copies(arguments, "cpu")))
        for level in extension.LEVELS:
            with extension.using(level):
                result = kernel.compiled(*copies(arguments, "cpu"))
            if result is not NotImplemented:
                assert case.read(result) == expected, (level, arguments)
                compared += 1
    assert compared


@functools.cache
def valid_calls():
    """By C function, the arguments of one call that the cases lead to: the largest that is still quick."""
    functions, calls = extension.functions, {}

    def size(arguments):
        arrays = [each for each in arguments if isinstance(each, np.ndarray)]
        elements = sum(each.size for each in arrays)
        return elements < 100_000, len(arrays), elements if elements < 100_000 else -elements

    def record(name, *arguments):
        if name not in calls or size(arguments) > size(calls[name]):
            calls[name] = fresh(arguments)
        return getattr(functions, name)(*arguments)

    spy = types.SimpleNamespace(**{name: functools.partial(record, name) for name in EXPORTED})
    with extension.using(extension.LEVELS[-1]), pytest.MonkeyPatch.context() as patch:
        patch.setattr(extension, "functions", spy)
        for name in COMPILED:
            for arguments in CASES[name].arguments():
                KERNELS[name].compiled(*copies(arguments, "cpu"))
    return calls


def fresh(arguments):
    """Each array in an allocation of its own, whose ends the address sanitizer guards."""
    return [each.copy() if isinstance(each, np.ndarray) else copy.copy(each) for each in arguments]


def outcome(name, position=0, change=lambda argument: argument):
    """The result of the valid call with one argument changed, and all arguments afterwards."""
    arguments = fresh(valid_calls()[name])
    arguments[position] = change(arguments[position])
    return getattr(extension.functions, name)(*arguments), *arguments


def positions(name, kind):
    return [position for position, each in enumerate(valid_calls()[name]) if isinstance(each, kind)]


def misaligned(array):
    return np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("name", EXPORTED)
def test_wrong_buffers_are_refused(name):
    assert name in valid_calls(), "No case of a kernel with a compiled version reaches this function."
    valid, after = valid_calls()[name], outcome(name)[1:]
    with pytest.raises(TypeError, match="arguments"):
        getattr(extension.functions, name)(*valid[:-1])
    for position in positions(name, np.ndarray):
        wrong = [
            (lambda a: np.zeros_like(a, np.complex64), "dtype"),
            (lambda a: a[None], "axes"),
            (np.ndarray.tolist, "list"),
        ]
        if valid[position].itemsize > 1 and valid[position].size:
            wrong += [(misaligned, "aligned"), (lambda a: a.astype(a.dtype.newbyteorder()), "dtype")]
        if raw(valid[position]) != raw(after[position]):
            wrong += [(read_only, "read-only")]
        for change, message in wrong:
            with pytest.raises((TypeError, ValueError), match=message):
                outcome(name, position, change)


@pytest.mark.parametrize("name", EXPORTED)
def test_a_strided_array_is_refused_or_read_rightly(name):
    def results(*change):
        return [raw(each) for each in outcome(name, *change) if each is not None]

    for position in positions(name, np.ndarray):
        for change in lambda a: np.stack([a, a], -1)[..., 0], lambda a: np.flip(np.flip(a).copy()):
            try:
                assert results(position, change) == results()
            except ValueError as error:
                assert "not contiguous" in str(error)


@pytest.mark.parametrize("name", EXPORTED)
def test_wrong_sizes_and_indices_stay_within_the_buffers(name):
    """Such a call may be refused or not. Reaching outside a buffer is a crash, or an error under the sanitizers."""
    changes = [(at, lambda _, n=n: n) for at in positions(name, int) for n in (-(2**40), -1, 0, 2**20, 2**40)]
    for at in positions(name, np.ndarray):
        array = valid_calls()[name][at]
        for axis, size in enumerate(array.shape):
            changes += [(at, functools.partial(np.take, indices=np.arange(n), axis=axis)) for n in (0, size // 2)]
        if array.dtype.kind == "i" and raw(array) == raw(outcome(name)[1 + at]):
            extremes = -1, np.iinfo(array.dtype).max // 2
            changes += [(at, functools.partial(np.full_like, fill_value=n)) for n in extremes]
    for level in extension.LEVELS:
        with extension.using(level):
            for change in changes:
                with contextlib.suppress(ValueError):
                    assert isinstance(outcome(name, *change)[0], int)


def test_an_output_may_not_overlap_an_input():
    memory = np.zeros(100, np.int64)
    totals, values = memory[:72].reshape(1, 1, 72), memory.view(np.float64)[None]
    extension.functions.add_sums(totals, values[:, :71:-1], None, None)
    with pytest.raises(ValueError, match="overlaps"):
        extension.functions.add_sums(totals, values[:, :70:-1], None, None)


def test_the_dispatcher_takes_the_compiled_version_unless_it_is_off_or_declines(monkeypatch):
    monkeypatch.setattr(dispatch, "KERNELS", {})
    which = dispatch.kernel(compiled=lambda x: "compiled" if len(x) else NotImplemented)(lambda x: "reference")
    with extension.using("portable"):
        assert (which(torch.ones(1)), which(np.ones(1)), which(np.ones(0))) == ("compiled", "compiled", "reference")
        with extension.using(None):
            assert which(np.ones(1)) == "reference" and "switched off" in extension.describe()
        assert extension.describe() == "the C extension (portable)"


def test_the_environment_chooses_the_level(monkeypatch):
    for value, level in {"": extension.LEVELS[-1], "OFF": None, "0": None, "portable": "portable"}.items():
        monkeypatch.setenv("EXACTMETRICS_EXTENSION", value)
        assert extension._from_environment() == level
    monkeypatch.setenv("EXACTMETRICS_EXTENSION", "fast")
    with pytest.raises(ValueError, match="on, off, portable"):
        extension._from_environment()
