"""The machinery of `MeanAveragePrecision`.

| File | Job |
|---|---|
| `images`, `masks` | check a batch, and turn each image into the few numbers that are kept of it |
| `matching` | rank all detections, and match them with the objects by COCO's rules |
| `curves` | precision and recall, for any weights of the images |
| `coco_files` | read and write COCO's JSON files |
| `stock_states` | convert to and from the states of TorchMetrics' class |
"""
