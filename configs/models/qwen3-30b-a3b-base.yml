# Qwen3 30B-A3B Base, whose tokenizer has another EOS
base_config: qwen3-30b-a3b.yml
tokenizer_path: Qwen/Qwen3-30B-A3B-Base
