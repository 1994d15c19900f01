"""One run, on every rank: the controller that each front end calls, and its parts."""
