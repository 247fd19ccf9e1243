"""Running a user's script on several backends, and comparing the weights.

`rank` and `patches` run in the script's processes and fill in the `records`. `inquiry` chooses
the runs and the reference, and `comparison` judges two runs.
"""
