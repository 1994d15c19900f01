"""The front end for hand-written loops, behind `lastgood.torch.Guard`."""
