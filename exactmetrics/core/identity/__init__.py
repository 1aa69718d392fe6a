"""Which sample a row is, which rank counts it, and whether every sample arrived.

| When | Files |
|---|---|
| in a tracked loop | `cursor` (what the loader says), `placing` (the rules for an update), `read_ahead`, `reordering` |
| in `compute` | `reports` and `summary` (what the ranks tell each other), then `reconcile` (who owns what) |
| judging tracked rows | `coverage` (the rules for a pass), `feeds`, `replicas`, `scalars`, `spot_checks`, `marks` |
| judging `index=` | `ids`, `duplicates` |
| comparing rows | `hashing`, `fingerprints`, `probes` |
"""
