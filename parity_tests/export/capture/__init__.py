"""This writes down what one eager call of a model does.

The model runs on its real tensors, and so takes the path that it takes in training. Each size or
value that Python reads from a tensor stays tied to that tensor. Where Python decides on one, the
record gets a check, which Java makes again at each call.
"""
