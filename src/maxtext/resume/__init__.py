"""Works out how a job resumes from a checkpoint: its length, data position and tokenizer. It loads no JAX."""
