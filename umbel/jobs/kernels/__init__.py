"""Small models on compiled loops. PyTorch spends most of such a model's step on dispatch and on half-empty vectors."""
