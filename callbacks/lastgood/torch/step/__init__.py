"""One guarded PyTorch step, which every PyTorch front end drives through `StepGuard`."""
