"""Accuracy metrics of detections against ground truth."""
