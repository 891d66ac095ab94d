"""What runs at each call: the boundary, assumptions and their checks, and autograd."""
