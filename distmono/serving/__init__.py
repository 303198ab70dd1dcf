"""The HTTP service: an ingress that holds the tree, pools of experts, a solver and the metrics."""
