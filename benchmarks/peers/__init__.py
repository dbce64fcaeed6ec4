"""The same work in tuned PyTorch and in easyfsl. speed.py runs it in a process of its own."""
