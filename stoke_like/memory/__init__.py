"""What a rank will hold at the most, worked out without running the model on real tensors.

`estimator` is the way in. `job` and `costs` are the formula for the model's state, and need no
torch.
"""
