"""The vLLM engine. It gets and returns token ids, so prompts and answers are made as for transformers."""

import importlib
import itertools
import os
import queue
from typing import Any

import torch

from gpufleet.service_spec import ModelServerSpec
from gpufleet.units import MIB

from ..adapters.base import Base
from .errors import RequestError, server_failure, unloadable
from .generation import MAX_LOADED, Generation
from .store import Adapter

RANKS = (64, 128, 256, 320, 512)
"""vLLM sets memory aside for one of these ranks at its start, and refuses an adapter of a higher one."""
# vLLM's budget leaves out part of the CUDA context, so a little of the job's memory stays free.
FILL = 0.9


class VllmEngine:
    def __init__(
        self, spec: ModelServerSpec, outline: Base, max_length: int, rank: int, vram_mb: int | None
    ) -> None:
        """Load the base. `rank` is the highest among the adapters that are known so far."""
        # In this process, the job has one CUDA context, and no child that a signal could leave behind.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        self._vllm = importlib.import_module("vllm")
        self._lora_request = importlib.import_module("vllm.lora.request").LoRARequest
        self._repetition_penalty = outline.model.generation_config.repetition_penalty or 1.0
        free, total = torch.cuda.mem_get_info()
        arguments = self._vllm.EngineArgs(
            model=spec.base_model,
            revision=spec.revision,
            dtype="bfloat16",
            max_model_len=max_length,
            max_num_seqs=spec.max_batch,
            gpu_memory_utilization=FILL * min(free, vram_mb * MIB if vram_mb else free) / total,
            # CUDA graphs take memory that a small share can't spare.
            enforce_eager=bool(vram_mb),
            enable_lora=True,
            max_loras=min(spec.max_batch, MAX_LOADED),
            max_cpu_loras=max(MAX_LOADED, len(spec.adapters)),
            max_lora_rank=next((one for one in RANKS if one >= rank), RANKS[-1]),
            disable_log_stats=True,
        )
        self._engine = self._vllm.LLMEngine.from_engine_args(arguments)
        self._incoming: queue.SimpleQueue[Generation | None] = queue.SimpleQueue()
        self._running: dict[str, Generation] = {}
        self._numbers = itertools.count()

    def load(self, adapter: Adapter) -> None:
        try:
            self._engine.add_lora(self._lora(adapter))
        except Exception as error:  # vLLM has no one error for an adapter that it can't take.
            raise unloadable(adapter.id, error, "Serve it with engine: transformers.") from None

    def submit(self, generation: Generation) -> None:
        self._incoming.put(generation)

    def close(self) -> None:
        self._incoming.put(None)

    def run(self) -> None:
        while True:
            while not (self._running and self._incoming.empty()):
                if not (generation := self._incoming.get()):
                    return
                self._start(generation)
            if over := [name for name, generation in self._running.items() if generation.is_over]:
                self._engine.abort_request(over)
                self._running = {name: one for name, one in self._running.items() if name not in over}
            for output in self._engine.step() if self._running else ():
                self._pass_on(output)

    def _start(self, generation: Generation) -> None:
        asked, name = generation.parameters, str(next(self._numbers))
        try:
            sampling = self._vllm.SamplingParams(
                # vLLM refuses a top_p of 0, and takes a seed of -1 for none.
                temperature=asked.temperature if asked.top_p else 0,
                top_p=asked.top_p or 1,
                seed=None if asked.seed is None else asked.seed % 2**63,
                frequency_penalty=asked.frequency_penalty,
                presence_penalty=asked.presence_penalty,
                repetition_penalty=self._repetition_penalty,
                max_tokens=generation.max_tokens,
                stop_token_ids=generation.stop_ids,
                ignore_eos=True,
                detokenize=False,
            )
            # Loaded here, a bad adapter fails its own request. Loaded by a step, it would end the engine.
            if adapter := generation.adapter:
                self.load(adapter)
            prompt = {"prompt_token_ids": generation.prompt}
            self._engine.add_request(name, prompt, sampling, lora_request=adapter and self._lora(adapter))
            self._running[name] = generation
        except Exception as error:
            generation.fail(error if isinstance(error, RequestError) else server_failure(error))

    def _pass_on(self, output: Any) -> None:
        if not (generation := self._running.get(output.request_id)):
            return
        (answer,) = output.outputs
        for token in answer.token_ids[len(generation.tokens) :]:
            generation.add(token)
        if output.finished:
            del self._running[output.request_id]
            if not generation.is_over:
                generation.fail(server_failure(RuntimeError(f"vLLM ended it with {answer.finish_reason}")))

    def _lora(self, adapter: Adapter) -> Any:
        return self._lora_request(f"adapter-{adapter.id}", adapter.id, str(adapter.folder))
