"""`maxtext generate`: loads weights, and samples the continuation of one prompt."""

from maxtext.configs.schema import Config
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError
from maxtext.evaluation.generation import Decoder, sampling_of
from maxtext.evaluation.prompting import ChatPrompts
from maxtext.trainers.pre_train import memory_check
from maxtext.trainers.pre_train.inference import inference_program
from maxtext.trainers.pre_train.start import load_params


def complete(config: Config, weights: str) -> str:
    """Returns the prompt with its continuation, or with apply_chat_template, only the answer to it."""
    tokenizer = Tokenizer(config)
    if config.apply_chat_template:
        chat = ChatPrompts(config, tokenizer)
        prompt, stop_ids = chat.template.prompt_ids([{"role": "user", "content": config.prompt}]), chat.stop_ids
    else:
        prompt, stop_ids = tokenizer.prompt(config.prompt), {tokenizer.eos}
    if not 0 < len(prompt) < config.max_target_length:
        raise InputError(
            f"prompt has {len(prompt)} tokens. It needs 1 or more, and fewer than "
            f"max_target_length={config.max_target_length}."
        )
    # One sequence cannot be split over cores, and no batches are counted. Any adapters are merged once, on loading.
    program = inference_program(config.updated({"cpu_cores": 1, "eval_steps": 0, "lora_rank": 0}))
    decoder = Decoder(program, load_params(program, weights), tokenizer.size)
    sampling, seeds = sampling_of(config), [config.init_weights_seed]
    with memory_check.running_out():
        (generated,) = decoder([prompt], config.max_new_tokens, sampling, lambda ids: ids[-1] in stop_ids, seeds)
    if generated[-1] in stop_ids:
        generated = generated[:-1]
    return tokenizer.vocabulary.decode(generated if config.apply_chat_template else prompt + generated)
