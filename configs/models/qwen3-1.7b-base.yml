# Qwen3 1.7B Base, whose tokenizer has another EOS
base_config: qwen3-1.7b.yml
tokenizer_path: Qwen/Qwen3-1.7B-Base
