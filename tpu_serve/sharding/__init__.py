"""How a model is split over the devices, and the collectives that join it again."""
