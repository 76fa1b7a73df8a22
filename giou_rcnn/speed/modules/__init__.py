"""A faster method for each of Detectron2's modules, on any device. `rewrites.py` applies them."""
