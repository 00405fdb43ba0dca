# Qwen3 4B Base, whose tokenizer has another EOS
base_config: qwen3-4b.yml
tokenizer_path: Qwen/Qwen3-4B-Base
