"""Changes a network's weights, as little as its behaviour can tell, until it meets a spec."""
