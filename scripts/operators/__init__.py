"""The parts of `check_operators.py`."""
