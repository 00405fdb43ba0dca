"""A model backend for lm-evaluation-harness. Importing this registers it as `maxtext`."""

import hashlib
import itertools
import json
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import Any

import lm_eval.models  # noqa: F401  # Its own backends register only while there is no other.
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

from maxtext.checkpoint import weights_source
from maxtext.configs.data_checks import tokenizer_problem
from maxtext.configs.schema import Sampling
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError, note
from maxtext.evaluation.generation import Decoder, sampling_of
from maxtext.evaluation.likelihood import Likelihoods, Scores
from maxtext.evaluation.prompting import ChatPrompts
from maxtext.evaluation.requests import Request, context_ids, from_pairs, rolling
from maxtext.resume import tokenization
from maxtext.trainers.pre_train.inference import inference_program
from maxtext.trainers.pre_train.start import load_params


@register_model("maxtext")
class MaxTextLM(LM):
    """Scores and generates for lm-evaluation-harness, with the same code as `maxtext eval` and `maxtext generate`."""

    def __init__(self, config: str = "", batch_size: Any = 1, device: Any = None, **settings: Any) -> None:
        """`config` is a YAML file, and `settings` are keys as for `maxtext eval`. JAX chooses the device.

        `batch_size` is the number of prompts that generate together. Likelihoods are packed as for `maxtext eval`.
        """
        super().__init__()
        if not str(batch_size).isdecimal() or not int(batch_size) or settings.pop("max_batch_size", None):
            raise InputError(f"--batch_size {batch_size} must be a number of prompts, with no --max_batch_size.")
        if "apply_chat_template" in settings:
            raise InputError("apply_chat_template is an option of the harness here. Give it as --apply_chat_template.")
        self.names_template = any(key.startswith("chat_template") for key in settings)
        settings["apply_chat_template"] = True  # So that the run's template is at hand if the harness asks for it.
        words = [config] if config else []
        words += [f"{key}={value}" for key, value in settings.items()]
        self.config, source = weights_source.configured([None, *words], False, ["eval_per_device_batch_size"])
        if problem := tokenizer_problem(self.config):
            raise InputError(problem)
        tokenization.check_reading(self.config, source, generates=True)
        self.tokenizer, self._generation_batch = Tokenizer(self.config, quiet=True), int(batch_size)
        self.program, self.length = inference_program(self.config, embedded=True), self.config.max_target_length
        self.params = load_params(self.program, source)
        self.likelihoods = Likelihoods(self.program)
        self.in_chat = False  # Whether the harness has asked for the template, and so writes its contexts with it.

    @cached_property
    def _chat(self) -> ChatPrompts:
        return ChatPrompts(self.config, self.tokenizer)

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of prompts. It asks only under a chat template, even if that cache has them."""
        self.in_chat = True
        return hashlib.sha256(f"{self.tokenizer.fingerprint} {self._chat.template.fingerprint}".encode()).hexdigest()

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template not in ("", "default"):
            raise InputError(f"--apply_chat_template takes no name here. Give {chat_template} as chat_template_path.")
        return self._chat.source if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        self.in_chat = True
        return self._chat.text(chat_history, add_generation_prompt)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        asked = from_pairs(self._tokenizer_for(requests)[0], [request.args for request in requests])
        if not all(0 < len(request.continuation) <= self.length for request in asked):
            raise InputError(
                f"A continuation has no token, or more than max_target_length={self.length}. Check the task."
            )
        self._note_cut(sum(request.size > self.length for request in asked))
        cut = [Request(context[-(self.length + 1 - len(ids)) :], ids) for context, ids in asked]
        totals, _, greedy, _ = self._scores(cut, choices=True)
        return self._cache("loglikelihood", requests, list(zip(totals.tolist(), greedy.tolist(), strict=True)))

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        encoded = self.tokenizer.vocabulary.encode([request.args[0] for request in requests])
        windows = [[*rolling(np.array([self.tokenizer.opening, *ids], np.int32), self.length)] for ids in encoded]
        totals = iter(self._scores([*itertools.chain(*windows)], choices=False).totals.tolist())
        by_text = [sum(itertools.islice(totals, len(of_text)), 0.0) for of_text in windows]
        return self._cache("loglikelihood_rolling", requests, by_text)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        decoder, texts = Decoder(self.program, self.params, self.tokenizer.size), dict[int, str]()
        tokenizer, stop_ids = self._tokenizer_for(requests)
        encoded = tokenizer.vocabulary.encode([request.args[0] for request in requests])
        prompts = [context_ids(tokenizer, ids).tolist() for ids in encoded]
        options = [json.dumps(request.args[1], sort_keys=True) for request in requests]
        order = sorted(range(len(requests)), key=lambda index: (options[index], -len(prompts[index])))
        for option, group in itertools.groupby(tqdm(order, desc="Generating"), options.__getitem__):
            until, max_tokens, sampling = self._generation_options(json.loads(option))
            while indices := [*itertools.islice(group, self._generation_batch)]:
                self._note_cut(sum(len(prompts[index]) + max_tokens > self.length for index in indices))
                batch = [prompts[index][max_tokens - self.length :] for index in indices]
                seeds = [(self.config.init_weights_seed + index) % 2**32 for index in indices]
                generated = decoder(batch, max_tokens, sampling, partial(self._is_done, until, stop_ids), seeds)
                texts |= {
                    index: self._text(until, stop_ids, ids) for index, ids in zip(indices, generated, strict=True)
                }
        return self._cache("generate_until", requests, [texts[index] for index in range(len(requests))])

    def _tokenizer_for(self, requests: list[Instance]) -> tuple[Tokenizer, Collection[int | None]]:
        """Returns the tokenizer for these contexts, and the ids that end what follows them."""
        if self.in_chat and any(self._chat.wrote(request.args[0]) for request in requests):
            return self._chat.tokenizer, self._chat.stop_ids
        if self.names_template:
            note("without effect here: the chat template (needs --apply_chat_template)")
        return self.tokenizer, {self.tokenizer.eos}

    def _generation_options(self, given: dict[str, Any]) -> tuple[list[str], int, Sampling]:
        """Returns the stop strings, the token limit and the sampling settings for the harness's options."""
        options = dict(normalize_gen_kwargs(given))
        until = [text for text in options.pop("until") if text]
        max_tokens, samples = options.pop("max_gen_toks"), options.pop("do_sample")
        temperature, top_k, top_p = options.pop("temperature", 1.0), options.pop("top_k", 0), options.pop("top_p", 1.0)
        if options or (samples and top_k > 0 and top_p < 1):
            raise InputError(
                f"This backend lacks {', '.join(options) or 'top_k with top_p'} for generation. Remove that."
            )
        if not 0 < max_tokens < self.length:
            raise InputError(f"max_gen_toks={max_tokens} must be below max_target_length={self.length}. Change one.")
        keys = {"temperature": temperature, "top_k": top_k, "nucleus_p": top_p}
        if not (samples and temperature and top_p > 0):
            keys = {"strategy": "greedy"}
        elif top_k > 0:
            keys["strategy"] = "topk"
        else:
            keys["strategy"] = "nucleus" if top_p < 1 else "weighted"
        update = {f"decode_sampling_{key}": value for key, value in keys.items()}
        return until, max_tokens, sampling_of(self.config).updated(update)

    def _is_done(self, until: Sequence[str], stop_ids: Collection[int | None], ids: list[int]) -> bool:
        text = self.tokenizer.vocabulary.decode(ids)
        return ids[-1] in stop_ids or any(end in text for end in until)

    def _text(self, until: Sequence[str], stop_ids: Collection[int | None], ids: list[int]) -> str:
        """Decodes generated ids, up to the stop token or the first stop string."""
        text = self.tokenizer.vocabulary.decode(ids[:-1] if ids[-1] in stop_ids else ids)
        return text[: min((text.find(end) for end in until if end in text), default=None)]

    def _scores(self, asked: Sequence[Request], choices: bool) -> Scores:
        """Scores requests with a progress bar. `choices` says that neighbours can have the same context."""
        if not asked:
            return Scores(*np.zeros((4, 0)))
        packed = self.likelihoods.pack(asked, choices)
        with tqdm(total=len(self.likelihoods.batch_starts(packed)), desc="Scoring batches") as bar:
            return self.likelihoods(self.params, packed, bar.update)

    def _note_cut(self, count: int) -> None:
        if count:
            note(f"{count} context(s) lose their start, to fit in max_target_length={self.length}")

    def _cache(self, method: str, requests: list[Instance], results: list[Any]) -> list[Any]:
        """Adds the results to the harness's cache, if it has one, and returns them."""
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(method, request.args, result)
        return results
