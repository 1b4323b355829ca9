"""The Lightning callbacks that a run is made of."""
