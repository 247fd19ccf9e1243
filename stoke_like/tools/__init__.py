"""What the commands `verify`, `plan` and `doctor` work out. None of it is a public interface."""
