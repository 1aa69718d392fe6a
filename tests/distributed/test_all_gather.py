from collections import namedtuple

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_metric_learning.losses import ContrastiveLoss, CrossBatchMemory
from torch.nn.parallel import DistributedDataParallel

import exactmetrics as em
from exactmetrics.testing import simulate
from tests.core.toys import outcome
from tests.helpers import assert_close, bits

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.uint16, torch.uint64, torch.int64]
DTYPES += [torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float64, torch.complex64]
Pair = namedtuple("Pair", "left right")


def everything(rows):
    grid = torch.arange(14).view(2, 7).T[rows]
    names = [f"ümlaut/{row}.png" * row for row in range(7)][rows]
    return {
        "dtypes": tuple(grid.to(dtype) for dtype in DTYPES),
        "names": names,
        "nested": [Pair(grid[:, 0], {1: names}), None, torch.zeros(len(grid), 0, 3)],
    }


def test_uneven_and_empty_values_of_every_kind_come_in_rank_order(pool):
    def run(rank):
        gathered = em.all_gather(everything([slice(0, 2), slice(0, 0), slice(2, 7)][rank]))
        return bits(gathered), type(gathered["dtypes"]), gathered["nested"][0]._fields

    assert pool.run(3, run) == [(bits(everything(slice(7))), tuple, Pair._fields)] * 3


def test_one_large_shard_is_not_padded_to(pool):
    def run(rank):
        gathered = em.all_gather(torch.arange(500_000 if rank == 1 else rank))
        return len(gathered), gathered[-4:].tolist()

    assert pool.run(3, run) == [(500_002, [499_998, 499_999, 0, 1])] * 3


def test_float16_and_bfloat16_keep_their_values(pool):
    def run(rank):
        return bits(em.all_gather(torch.tensor([0.75, [0.1, 1e30][rank]], dtype=[torch.float16, torch.bfloat16][rank])))

    values = [0.75, torch.tensor(0.1).half().item(), 0.75, torch.tensor(1e30).bfloat16().item()]
    assert pool.run(2, run) == [bits(torch.tensor(values, dtype=torch.float32))] * 2


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        ([torch.tensor([4097]), torch.tensor([0.5]).half()], torch.tensor([4097, 0.5], dtype=torch.float64)),
        ([torch.tensor([200]).byte(), torch.tensor([-1]).char()], torch.tensor([200, -1]).short()),
        ([torch.ones(1).to(torch.float8_e5m2), torch.ones(1)], torch.ones(2)),
        ([torch.empty(0), torch.tensor([[2**60, 1]])], torch.tensor([[2**60, 1]])),
        ([torch.empty(0), torch.empty(0, 3)], torch.empty(0, 3)),
        ([torch.tensor(1), torch.tensor(2)], torch.tensor([1, 2])),
        ([("a", "b"), []], ["a", "b"]),
        ([{"x": ["a"], "y": ["b"]}, {"y": ["d"], "x": ["c"]}], {"x": ["a", "c"], "y": ["b", "d"]}),
    ],
)
def test_what_differs_between_ranks_is_reconciled(shards, expected):
    assert bits(simulate(2, lambda rank: em.all_gather(shards[rank]))) == [bits(expected)] * 2


def test_without_a_process_group_it_returns_a_copy():
    x = torch.arange(3.0, requires_grad=True)
    gathered = em.all_gather({"x": x, "names": ["a"]})
    gathered["x"].square().sum().backward()
    assert (gathered["names"], x.grad.tolist()) == (["a"], [0, 2, 4])
    assert gathered["x"].data_ptr() != x.data_ptr()


def test_what_cannot_be_joined_raises_on_every_rank_and_the_group_lives_on(pool):
    good = torch.ones(2, 3)
    faults = [
        (torch.ones(2, 4), em.SyncError, "(2, 3) on rank 0 and (2, 4) on rank 1"),
        (torch.ones(2), em.SyncError, "Only the first dimension"),
        ({"x": good}, em.SyncError, "one structure"),
        (["a"], em.SyncError, "one structure"),
        (None, em.SyncError, "one structure"),
        ([1, 2], em.InputError, "x[0] is a int"),
        (good.to_sparse(), em.InputError, "dense tensors"),
    ]

    def run(rank):
        for bad, kind, message in faults:
            raised, text = outcome(lambda: em.all_gather(bad if rank == 1 else good))  # noqa: B023
            assert raised is kind and message in text, text
        return em.all_gather(torch.tensor(rank)).tolist()

    assert pool.run(3, run, timeout=30) == [[0, 1, 2]] * 3


def test_a_subgroup(pool):
    def run(rank):
        group = dist.new_group([1, 2])
        return outcome(
            lambda: em.all_gather(torch.full([600_000 * (rank - 1) + 1 if rank else 0], rank), group=group).sum()
        )

    outsider, *members = pool.run(3, run)
    assert members == [1_200_003] * 2
    assert outsider[0] is em.SyncError and "not a member" in outsider[1]


def test_backward_sums_over_ranks_also_where_a_rank_needs_no_gradient():
    def run(rank):
        x = [torch.ones(2).half().requires_grad_(), torch.empty(0), torch.ones(1).requires_grad_(), torch.ones(1)][rank]
        gathered, labels = em.all_gather((x, torch.arange(len(x))))
        assert not labels.requires_grad
        (gathered * torch.arange(1, 5) * (rank + 1)).sum().backward()
        return x.requires_grad and bits(x.grad)

    assert simulate(4, run) == [bits(torch.tensor([10, 20]).half()), False, bits(torch.tensor([30.0])), False]


def nt_xent(first, second):
    views = F.normalize(torch.cat([first, second]), dim=1)
    similarities = (views @ views.T / 0.5).fill_diagonal_(-torch.inf)
    return F.cross_entropy(similarities, torch.arange(len(views)).roll(len(first)))


def train(rows, wrap, gather):
    """The loss and the gradients of three steps."""
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4)).double())
    inputs = torch.randn(9, 5, dtype=torch.float64)
    views = [(inputs + 0.3 * torch.randn_like(inputs))[rows] for _ in range(2)]
    history = []
    for _ in range(3):
        model.zero_grad()
        loss = nt_xent(*gather(model(torch.cat(views)).tensor_split(2)))
        loss.backward()
        history.append([loss.detach(), *(parameter.grad.clone() for parameter in model.parameters())])
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
    return history


@pytest.mark.parametrize("cuts", [(0, 3, 6, 9), (0, 1, 7, 9), (0, 0, 4, 9)], ids=["even", "uneven", "empty"])
def test_a_contrastive_loss_under_ddp_has_the_gradient_of_one_process(pool, cuts):
    expected = train(slice(9), lambda model: model, lambda views: views)
    assert expected[-1][0] < expected[0][0]
    results = pool.run(3, lambda rank: train(slice(*cuts[rank : rank + 2]), DistributedDataParallel, em.all_gather))
    assert_close(results, [expected] * 3)


def remember(rows, gather):
    torch.manual_seed(0)
    memory, losses = CrossBatchMemory(ContrastiveLoss(), embedding_size=4, memory_size=10), []
    for _ in range(4):  # enough for the queue to wrap round
        batch = torch.randn(8, 4, requires_grad=True), torch.randint(3, (8,)), torch.arange(8) % 2 == 1
        embeddings, labels, enqueue = gather(tuple(column[rows] for column in batch))
        losses.append(memory(embeddings, labels, enqueue_mask=enqueue))
        losses[-1].backward()
    return bits([memory.embedding_memory, memory.label_memory, memory.queue_idx, losses])


def test_cross_batch_memory_is_the_same_on_every_rank(pool):
    results = pool.run(3, lambda rank: remember([slice(0, 5), slice(5, 5), slice(5, 8)][rank], em.all_gather))
    assert results == [remember(slice(8), lambda batch: batch)] * 3
