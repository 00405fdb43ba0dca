"""Kimi delta attention (KDA, the letter K): linear attention whose state decays separately in each key channel."""
