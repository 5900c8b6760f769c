"""Network layers, written once for every framework. They run on tensors and constants alike."""
