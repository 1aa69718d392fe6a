"""Ordinary collate functions are tracked; those that reorder or drop rows are refused."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, default_collate

import exactmetrics as em
from tests.loaders.support import Seen, seed_all


def sentences(size, lengths=lambda index: 2 + index * 7 % 11):
    return [(torch.arange(lengths(index)) + index % 5 + 5, index % 3) for index in range(size)]


def pad(samples, batch_first=True):
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(tokens, batch_first), torch.tensor(labels)


def as_dict(samples):
    tokens, labels = pad(samples)
    return {"inputs": {"ids": tokens, "mask": tokens != 0}, "labels": labels, "size": len(samples), "extra": None}


@dataclasses.dataclass
class Batch:
    tokens: torch.Tensor
    labels: torch.Tensor


@dataclasses.dataclass(slots=True)
class SlottedBatch:
    tokens: torch.Tensor
    labels: torch.Tensor


def random_masks(samples):
    tokens, _ = pad(samples)
    mask = torch.rand(tokens.shape) < 0.3
    return tokens.masked_fill(mask, 1), tokens.masked_fill(~mask, -100), mask, torch.rand(len(tokens)) < 0.5


def mixup(samples):
    tokens, labels = pad(samples)
    partner = torch.randperm(len(labels))
    return (tokens + tokens[partner]) / 2, labels, labels[partner], labels.flip(0)


def offsets(samples):
    tokens = [sample[0] for sample in samples]
    return torch.cat(tokens), torch.tensor([0, *map(len, tokens[:-1])]).cumsum(0), torch.arange(len(tokens))


def in_place(samples):
    for tokens, _ in samples:
        tokens += 1
    return pad(samples)


def only_in_training(samples):
    raise RuntimeError("cannot be probed")


KEEPING = {
    "padding": pad,
    "time first": lambda samples: pad(samples, batch_first=False),
    "dict": as_dict,
    "dataclass": lambda samples: Batch(*pad(samples)),
    "slots": lambda samples: SlottedBatch(*pad(samples)),
    "arrays": lambda samples: [part.numpy() for part in pad(samples)],
    "identity": lambda samples: samples,
    "transposed": lambda samples: tuple(zip(*samples, strict=True)),
    "strings": lambda samples: [str(sample) for sample in samples],
    "other objects": lambda samples: ([object() for _ in samples], pad(samples)[1]),
    "packed": lambda samples: (pack_sequence([s[0] for s in samples], enforce_sorted=False), pad(samples)[1]),
    "offsets": offsets,
    "flattened": lambda samples: torch.cat([sample[0] for sample in samples])[None],
    "distinct labels": lambda samples: (pad(samples)[1].unique(), offsets(samples)[0]),
    "two views": lambda samples: torch.cat([pad(samples)[0]] * 2),
    "random masks": random_masks,
    "mixup": mixup,
    "in place": in_place,
    "failing": only_in_training,
}


@pytest.mark.parametrize("name", KEEPING)
def test_ordinary_collates_are_not_refused(name):
    datasets = [sentences(size) for size in (1, 2, 3, 5, 23, 200)] + [sentences(40, lambda index: 23)]
    for seed, dataset in enumerate(datasets):
        seed_all(seed)
        before = [(tokens.tolist(), label) for tokens, label in dataset]
        assert len(em.track(DataLoader(dataset, 500, collate_fn=KEEPING[name]), Seen())) == 1
        assert [(tokens.tolist(), label) for tokens, label in dataset] == before


def by_length(samples):
    return sorted(samples, key=lambda sample: -len(sample[0]))


def with_the_way_back(samples):
    order = np.argsort([len(sample[0]) for sample in samples], kind="stable")
    return pad([samples[i] for i in order]), np.argsort(order), torch.arange(len(samples))


def shuffled(samples):
    return pad(random.sample(samples, len(samples)))


@pytest.mark.parametrize("name", list(KEEPING)[:11])
def test_sorting_is_refused_in_any_container(name):
    loader = DataLoader(sentences(81), 4, collate_fn=lambda samples: KEEPING[name](by_length(samples)))
    with pytest.raises(em.InputError, match=r"reorders.*index="):
        em.track(loader, Seen())


@pytest.mark.parametrize("size", [3, 5, 81, 1000])
@pytest.mark.parametrize("collate", [with_the_way_back, lambda samples: pad(samples[::-1])])
def test_other_reorderings_are_refused(collate, size):
    with pytest.raises(em.InputError, match="reorders"):
        em.track(DataLoader(sentences(size), 4, collate_fn=collate), Seen())


@pytest.mark.parametrize("workers", [0, 1])
def test_shuffling_is_refused(workers):
    with pytest.raises(em.InputError, match="reorders"):
        em.track(DataLoader(sentences(50), 4, collate_fn=shuffled, num_workers=workers), Seen())


@pytest.mark.parametrize("name", ["padding", "dict", "dataclass", "identity", "strings"])
def test_dropping_is_refused(name):
    loader = DataLoader(sentences(50), 4, collate_fn=lambda samples: KEEPING[name]([s for s in samples if s[1]]))
    with pytest.raises(em.InputError, match=r"drops rows.*index="):
        em.track(loader, Seen())


def test_a_rare_drop_that_the_probe_misses_is_caught_by_the_update():
    def collate(samples):
        return default_collate([sample for sample in samples if sample != 6])

    metric, sampler = Seen(), torch.utils.data.DistributedSampler(range(10**4 + 1), 2, 0, shuffle=False)
    with pytest.raises(em.InputError, match=r"3 rows.*has 4.*trim=True"):
        for rows in em.track(DataLoader(range(10**4 + 1), 4, sampler=sampler, collate_fn=collate), metric):
            metric.update(rows, rows)


def test_the_probe_runs_once_however_many_passes():
    sizes = []
    tracked = em.track(DataLoader(range(8), 4, collate_fn=lambda rows: sizes.append(len(rows)) or rows), Seen())
    sizes.clear()
    assert list(tracked) == list(tracked) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert sizes == [4] * 4


def test_tokenizers_and_their_collators():
    import tokenizers
    import transformers

    words = ["[PAD]", "[MASK]", "[UNK]", *"abcdefgh"]
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="[PAD]", mask_token="[MASK]")
    texts = [" ".join(words[3 + (n + i) % 8] for i in range(1 + n % 9)) for n in range(60)]
    encoded = [tokenizer(text) for text in texts]

    def tokenize(texts):
        return tokenizer(texts, padding=True, return_tensors="pt")

    for dataset, make_collate in [
        (texts, lambda: tokenize),
        (encoded, lambda: transformers.DataCollatorWithPadding(tokenizer)),
        (encoded, lambda: transformers.DataCollatorForLanguageModeling(tokenizer, seed=3)),
    ]:
        plain, tracked = (DataLoader(dataset, 8, collate_fn=make_collate()) for _ in range(2))
        for ours, theirs in zip(em.track(tracked, Seen()), plain, strict=True):
            assert torch.equal(ours["input_ids"], theirs["input_ids"])
    with pytest.raises(em.InputError, match="reorders"):
        em.track(DataLoader(texts, 8, collate_fn=lambda texts: tokenize(sorted(texts, key=len))), Seen())
