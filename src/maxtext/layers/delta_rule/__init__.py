"""Linear attention by the gated delta rule (the letter K).

The state decays separately in each key channel in Kimi delta attention (KDA), and as a whole in Gated DeltaNet.
"""
