"""Eight requests to /openai/v1, one after another and all at once, with stock PEFT's answers as the check.

python -m benchmarks.serving [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--tokens 48] [--rounds 3]

Three adapters are trained briefly on the example data, and served on this machine's CPU or card.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import openai
import peft
import transformers

from gpufleet.client import Client
from tests.support.lab import Lab

DATA = Path(__file__).parents[1] / "examples" / "fleet_log.jsonl"
TOPICS = ("the moon", "bread", "bicycles", "rivers", "chess", "bees", "volcanoes", "libraries")
CHATS = [[{"role": "user", "content": f"Write a long essay about {topic}."}] for topic in TOPICS]


def stock_answer(base: str, adapter: Path, chat: list[dict[str, str]], tokens: int) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    made = peft.PeftModel.from_pretrained(model, adapter).generate(
        **prompt, do_sample=False, max_new_tokens=tokens
    )
    return str(tokenizer.decode(made[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        lab.add_worker("birch")
        client = Client(lab.url, lab.connection.token)
        settings = {
            "base_model": options.model,
            "dataset": str(DATA),
            "steps": 3,
            "batch_size": 2,
            "lr": 5e-4,
        }
        job = {"kind": "adapter", "adapter": settings | {"precision": "fp32"}, "sweep": {"rank": [4, 8, 16]}}
        trained = {one.adapter_id: one.id for one in map(client.wait, client.submit_sweep(job).job_ids)}
        client.serve_adapters(list(trained))
        api = openai.OpenAI(base_url=f"{lab.url}/openai/v1", api_key=lab.connection.token)

        def ask(adapter: int, chat: list[dict[str, str]]) -> tuple[str, int]:
            answer = api.chat.completions.create(
                model=f"adapter-{adapter}", messages=chat, temperature=0, max_tokens=options.tokens
            )
            return answer.choices[0].message.content, answer.usage.completion_tokens

        for adapter, job_id in trained.items():
            client.download(job_id, saved := Path(folder, f"adapter-{adapter}"))
            is_same = ask(adapter, CHATS[0])[0] == stock_answer(
                options.model, saved, CHATS[0], options.tokens
            )
            print(f"adapter-{adapter} answers as stock PEFT does: {is_same}")
        for name, adapters in {"three adapters": [*trained] * 3, "one adapter": [min(trained)] * 8}.items():
            ratios = []
            for _ in range(options.rounds):
                took_s, answers = [], []
                for at_once in (1, 8):
                    began_s = time.perf_counter()
                    with ThreadPoolExecutor(at_once) as threads:
                        answers.append(list(threads.map(ask, adapters, CHATS)))
                    took_s.append(time.perf_counter() - began_s)
                ratios.append(took_s[0] / took_s[1])
                tokens, is_same = sum(count for _, count in answers[0]), answers[0] == answers[1]
                print(f"{tokens} tokens in {took_s[0]:.1f} s, or {took_s[1]:.1f} s at once; same: {is_same}")
            print(f"{name}: {numpy.median(ratios):.2f}x sooner at once")


if __name__ == "__main__":
    main()
