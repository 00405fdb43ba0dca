"""Manifold-constrained hyper-connections (mHC): a residual scheme with several streams that each token remixes."""
