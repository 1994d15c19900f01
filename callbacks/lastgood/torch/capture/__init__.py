"""PyTorch's kinds of `Entry`, and the memory that their copies go to."""
