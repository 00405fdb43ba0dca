"""Works out what a job would read, and shows it, for inspect_data."""
