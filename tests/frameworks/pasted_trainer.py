"""The subclass that the manual of 0.1.0 had users paste into their programs. It must keep working as it is."""

import transformers

import exactmetrics as em


class ExactTrainer(transformers.Trainer):
    def __init__(self, *args, metric, **kwargs):
        super().__init__(*args, **kwargs)
        self.metric = metric

    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        loss, logits, labels = super().prediction_step(model, inputs, False, ignore_keys)
        self.metric.update(logits, labels)
        return (loss, None, None) if prediction_loss_only else (loss, logits, labels)

    def evaluation_loop(self, dataloader, *args, metric_key_prefix="eval", **kwargs):
        self.metric.reset()
        tracked = em.track(dataloader, self.metric)
        output = super().evaluation_loop(tracked, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        output.metrics[f"{metric_key_prefix}_ap"] = self.metric.compute().item()
        return output
