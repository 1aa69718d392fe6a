"""Tiny models and data. A sample's logits are rounded, so that they do not depend on the batch that it is in."""

import tempfile

import torch
import transformers

from exactmetrics.huggingface import ExactSeq2SeqTrainer, ExactTrainer

VOCABULARY = 11
_BERT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_TIMES = ("runtime", "per_second", "preparation_time")


def steady(model, head):
    """The model in float64, with the outputs of its head rounded to multiples of 1/64."""
    getattr(model, head).register_forward_hook(lambda module, args, logits: (logits * 64).round() / 64)
    return model.double().eval()


def bert(kind="ForSequenceClassification", head="classifier", **options):
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=VOCABULARY, initializer_range=0.7, **_BERT, **options)
    return steady(getattr(transformers, f"Bert{kind}")(config), head)


def gpt():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 16, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, initializer_range=0.7, **sizes)
    return steady(transformers.GPT2LMHeadModel(config), "lm_head")


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.7, **_BERT)
    return steady(transformers.LlamaForCausalLM(config), "lm_head")


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return steady(transformers.T5ForConditionalGeneration(config), "lm_head")


def sentences(count=13, label=lambda number, tokens: number % 3, length=None):
    generator = torch.Generator().manual_seed(1)
    rows = [torch.randint(2, VOCABULARY, (length or 3 + n % 5,), generator=generator) for n in range(count)]
    return [{"input_ids": tokens, "labels": label(number, tokens)} for number, tokens in enumerate(rows)]


def texts(count=13):
    return sentences(count, lambda number, tokens: tokens.clone())


def padded(samples):
    """Pads each batch to its own longest sample."""
    samples = [{**each, "attention_mask": torch.ones_like(each["input_ids"])} for each in samples]
    batch = {}
    for key in samples[0]:
        values = [torch.as_tensor(each[key]) for each in samples]
        values = [value.double() if value.is_floating_point() else value for value in values]
        fill = -100 if key == "labels" else 0
        batch[key] = torch.nn.utils.rnn.pad_sequence(values, True, fill) if values[0].ndim else torch.stack(values)
    return batch


def one_by_one(model, samples):
    """The model's outputs for each sample by itself."""
    with torch.no_grad():
        return [model(**padded([sample])) for sample in samples]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def trainer(model, batch_size=2, cls=ExactTrainer, arguments=(), folder=None, **options):
    make = transformers.Seq2SeqTrainingArguments if cls is ExactSeq2SeqTrainer else transformers.TrainingArguments
    fixed = {"per_device_eval_batch_size": batch_size, "use_cpu": True, "disable_tqdm": True}
    made = cls(model, make(folder or tempfile.gettempdir(), **fixed, **dict(arguments)), padded, **options)
    made.remove_callback(transformers.PrinterCallback)
    return made


def untimed(results):
    return {key: value for key, value in results.items() if not key.endswith(_TIMES)}


def on_any_split(pool, job, *args):
    """The one value of `job(batch_size, *args)` in one process, and on three ranks with padding in some or all rows."""
    found = [
        result
        for ranks, sizes in ((1, [4]), (3, [2, 7]))
        for results in pool.run(ranks, lambda rank, sizes=sizes: [job(size, *args) for size in sizes], timeout=60)
        for result in results
    ]
    assert found == [found[0]] * 7
    return found[0]
