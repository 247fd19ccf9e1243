"""`stoke-like plan`: what a model costs a rank on each backend.

`choice` compares the figures of `stoke_like.memory`. Only `factory`, which builds a user's model,
and `tracing`, which counts its activations, need torch.
"""
