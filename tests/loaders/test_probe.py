"""A collate function that reorders or drops rows is found out, cheaply, and an ordinary one raises no alarm."""

import dataclasses
import random
import weakref

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import exactmetrics as em
from exactmetrics.loaders.collating import collate_fault
from tests.loaders.support import Seen, seed_all, seen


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


def graphs(samples):
    sizes = torch.tensor([len(tokens) for tokens, _ in samples])
    nodes = torch.cat([tokens for tokens, _ in samples])
    edges = torch.arange(len(nodes)).expand(2, -1)
    return {"x": nodes, "edges": edges, "batch": torch.repeat_interleave(sizes), "y": pad(samples)[1]}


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
    "graphs": graphs,
    "class counts": lambda samples: (pad(samples)[0], pad(samples)[1].bincount(minlength=3)),
    "squeezed": lambda samples: [part.squeeze() for part in pad(samples)],
    "mixup": mixup,
    "in place": in_place,
    "failing": only_in_training,
}


@pytest.mark.parametrize("name", KEEPING)
def test_ordinary_collates_raise_no_alarm(name):
    datasets = [sentences(size) for size in (1, 2, 3, 5, 23, 200)] + [sentences(40, lambda index: 23)]
    datasets += [sentences(3, lambda index: 3 - index), sentences(2, lambda index: 3)]
    for seed, dataset in enumerate(datasets):
        seed_all(seed)
        before = [(tokens.tolist(), label) for tokens, label in dataset]
        assert collate_fault(DataLoader(dataset, 500, collate_fn=KEEPING[name])) is None
        assert [(tokens.tolist(), label) for tokens, label in dataset] == before


def by_length(samples):
    return sorted(samples, key=lambda sample: -len(sample[0]))


def with_the_way_back(samples):
    order = np.argsort([len(sample[0]) for sample in samples], kind="stable")
    return pad([samples[i] for i in order]), np.argsort(order), torch.arange(len(samples))


def shuffled(samples):
    return pad(random.sample(samples, len(samples)))


def fault(collate, size=81, **options):
    return collate_fault(DataLoader(sentences(size), 4, collate_fn=collate, **options))


@pytest.mark.parametrize("name", [*list(KEEPING)[:11], "graphs", "squeezed"])
def test_sorting_is_found_in_any_container(name):
    assert "reorders" in fault(lambda samples: KEEPING[name](by_length(samples)))


def names(samples):
    return [f"sample {len(tokens)} {label}" for tokens, label in samples]


REORDERING = {
    "with the way back": with_the_way_back,
    "reversed": lambda samples: pad(samples[::-1]),
    "only the tensors": lambda samples: (*pad(by_length(samples)), names(samples)),
    "only the names": lambda samples: (*pad(samples), names(by_length(samples))),
    "only the tokens": lambda samples: (pad(by_length(samples))[0], pad(samples)[1]),
    "only the tensors, reversed": lambda samples: (*pad(samples[::-1]), names(samples)),
}


@pytest.mark.parametrize("size", [2, 3, 5, 81, 1000])
@pytest.mark.parametrize("name", REORDERING)
def test_other_reorderings_are_found(name, size):
    assert "reorders" in fault(REORDERING[name], size)


@pytest.mark.parametrize("workers", [0, 1])
def test_shuffling_is_found(workers):
    assert "reorders" in fault(shuffled, num_workers=workers)


@pytest.mark.parametrize("name", ["padding", "dict", "dataclass", "identity", "strings"])
def test_dropping_is_found(name):
    assert "drops rows" in fault(lambda samples: KEEPING[name]([s for s in samples if s[1]]))


def sum_of_sorted_values(ranks, **options):
    def collate(samples):
        return torch.tensor(sorted(samples, reverse=True)), [f"sample {n}" for n in samples]

    def run(rank):
        metric, sampler = em.SumMetric(), DistributedSampler(range(45), ranks, rank, shuffle=False)
        for values, _ in em.track(DataLoader(range(45), 4, sampler=sampler, collate_fn=collate), metric, **options):
            metric.update(values)
        return metric.compute().item()

    return em.testing.simulate(ranks, run)


def test_a_reordering_is_refused_only_if_padding_must_be_found_by_row():
    with pytest.raises(em.InputError, match=r"reorders.*trim=True"):
        sum_of_sorted_values(4)
    assert sum_of_sorted_values(4, trim=True) == [990] * 4
    assert sum_of_sorted_values(3) == [990] * 3


def test_concatenated_graphs_are_placed_by_their_batch_vector():
    dataset = [(torch.full((1 + n % 4,), n), n % 3) for n in range(23)]

    def run(rank):
        metric, sampler = Seen(), DistributedSampler(dataset, 3, rank)
        for batch in em.track(DataLoader(dataset, 3, sampler=sampler, collate_fn=graphs), metric):
            metric.update(batch["x"], batch["x"], owner=batch["batch"])
        return seen(metric)

    assert em.testing.simulate(3, run) == [torch.cat([nodes for nodes, _ in dataset]).tolist()] * 3


class Images:
    """Counts the images that are made, and how many are alive at once."""

    def __init__(self):
        self.alive, self.made, self.peak = weakref.WeakValueDictionary(), 0, 0

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        self.made += 1
        return self.note(torch.full((1, 3, 512, 512), float(index % 1000))), index % 7

    def note(self, images):
        self.alive[id(images)] = images
        self.peak = max(self.peak, sum(map(len, self.alive.values())))
        return images

    def collate(self, samples):
        return self.note(torch.cat([self.note(image) for image, _ in samples])), [label for _, label in samples]


@pytest.mark.parametrize(("batch_size", "peak", "made"), [(2, 5, 8), (4, 8, 8), (4096, 46, 23)])
def test_the_probe_holds_about_two_batches(batch_size, peak, made):
    images = Images()
    assert collate_fault(DataLoader(images, batch_size, collate_fn=images.collate)) is None
    assert images.peak <= peak
    assert images.made <= made


@pytest.mark.parametrize("reorder", [lambda samples: sorted(samples, key=lambda s: s[1]), lambda s: s[::-1]])
def test_reordering_is_found_in_small_batches_of_large_samples(reorder):
    images = Images()
    assert "reorders" in collate_fault(DataLoader(images, 2, collate_fn=lambda s: images.collate(reorder(s))))


def test_a_rare_drop_that_the_probe_misses_is_caught_by_the_update():
    def collate(samples):
        return default_collate([sample for sample in samples if sample != 6])

    metric, sampler = Seen(), DistributedSampler(range(10**4 + 1), 2, 0, shuffle=False)
    with pytest.raises(em.InputError, match=r"3 rows.*has 4.*trim=True"):
        for rows in em.track(DataLoader(range(10**4 + 1), 4, sampler=sampler, collate_fn=collate), metric):
            metric.update(rows, rows)


def test_the_probe_runs_only_if_the_order_matters_and_once_for_a_loader():
    sizes = []
    loader = DataLoader(range(8), 4, collate_fn=lambda rows: sizes.append(len(rows)) or torch.tensor(rows))

    def collated(metric):
        sizes.clear()
        for rows in em.track(loader, metric):
            metric.update(rows, rows)
        return list(sizes)

    assert collated(em.MeanAbsoluteError()) == [4, 4]
    assert len(collated(Seen())) > 2
    assert collated(Seen()) == [4, 4]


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
            assert collate_fault(tracked) is None
            assert torch.equal(ours["input_ids"], theirs["input_ids"])
    assert "reorders" in collate_fault(DataLoader(texts, 8, collate_fn=lambda texts: tokenize(sorted(texts, key=len))))
