"""The machinery of `Exact`, and of the classes that are generated with it.

| File | Job |
|---|---|
| `arguments`, `signatures` | take the arguments of any `update` apart into columns, and put them together again |
| `replay` | the default mode: keep the inputs, and feed them to the stock metric in `compute` |
| `reducing`, `packing`, `stand_ins` | `reduce=True`: feed each sample alone, and add up the states that it leaves |
| `streaming` | `replay=False`: feed each batch at once, without its padding |
| `isolation`, `stock_states`, `forwarding` | copy a stock metric, read its states, and expose its attributes |
| `generated`, `stock_classes` | the exact class for each TorchMetrics class, and which of them are reduced |
| `formerly_generated`, `generated_states` | keep the interface and stored states of a class that is now native |
"""
