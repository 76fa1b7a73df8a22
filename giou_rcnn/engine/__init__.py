"""Training, evaluation and prediction, on Detectron2."""
