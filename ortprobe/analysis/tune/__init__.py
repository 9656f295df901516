"""The settings that `tune` compares, its measurements, and the choice among them."""
