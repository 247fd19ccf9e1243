"""Choosing the fastest set-up that fits in memory, for `backend="auto"` and its relatives.

`chooser` is the way in. `search` goes through the set-ups, asking `refusals` whether one can run,
`limit` whether it fits, and `speed` how long it takes. `consensus` keeps the ranks of one mind.
"""
