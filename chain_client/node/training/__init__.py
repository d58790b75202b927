"""The node's use of the trainer: planning, data loading, training, evaluation and audits."""
