"""What every backend must do, as cases that run in real processes against plain torch."""
