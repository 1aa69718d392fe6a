"""What a metric holds on one rank: the state, appending to it, and its stored form."""
