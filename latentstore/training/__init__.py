"""Windows for training: which ones, in what order, and how they reach the model."""
