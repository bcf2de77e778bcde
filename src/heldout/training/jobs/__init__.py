"""Training for each kind of model: a net, an n-gram model and a mixture."""
