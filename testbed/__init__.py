"""Compare network-layer and application-layer scheduling on real gloo traffic."""
