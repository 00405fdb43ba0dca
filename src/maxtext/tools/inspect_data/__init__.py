"""What inspect_data works out, and how it shows that."""
