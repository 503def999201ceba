"""Training: policy, data loading, augmentation, losses, distillation, pruning and the loop."""
