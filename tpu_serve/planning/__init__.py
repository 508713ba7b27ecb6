"""Makes plans, finds those that fit, and explains them."""
