"""The plain residual connection, the norms around a sublayer, and the factor on a layer's output."""
