"""Many comparisons over a grid, and the study that is judged from them."""
