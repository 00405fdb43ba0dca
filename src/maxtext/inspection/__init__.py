"""Reads what a compiled program does from the compiler's own output."""
