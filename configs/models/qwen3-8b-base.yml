# Qwen3 8B Base, whose tokenizer has another EOS
base_config: qwen3-8b.yml
tokenizer_path: Qwen/Qwen3-8B-Base
