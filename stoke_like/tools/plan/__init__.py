"""What a model's state costs a rank. Only `factory` needs torch."""
