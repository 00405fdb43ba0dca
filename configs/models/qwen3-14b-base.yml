# Qwen3 14B Base, whose tokenizer has another EOS
base_config: qwen3-14b.yml
tokenizer_path: Qwen/Qwen3-14B-Base
