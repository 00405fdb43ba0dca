"""The parts at the two ends of a model: the token embedding, the head, and the input of an MTP layer."""
