"""FewShotClassifier: fitting one support set, reviewing it, and saving the result."""
