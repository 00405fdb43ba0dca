"""What a compiled program does, read from the compiler's own output."""
