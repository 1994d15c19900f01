"""When a loss scaler's overflow is an incident."""

# A loss scale below this protects nothing, so an overflow is no longer the scaler's business.
MIN_USEFUL_SCALE = 1.0
COLLAPSED = "the loss scale has collapsed"
