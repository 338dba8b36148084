"""The baseline: one adapter with TRL's SFTTrainer.

python -m benchmarks.stock_trl SETTINGS_AS_JSON OUT

It learns the answers alone, in the model's chat template, in fp32 and with no gradient checkpointing.
"""

import json
import sys

import datasets
import peft
import torch
import trl


def as_chat(row):
    return {
        "prompt": [{"role": "user", "content": row["question"]}],
        "completion": [{"role": "assistant", "content": row["answer"]}],
    }


def main(job, out):
    with open(job["dataset"]) as file:
        rows = datasets.Dataset.from_list([as_chat(json.loads(line)) for line in file])
    config = trl.SFTConfig(
        out,
        model_init_kwargs={"dtype": "float32"},
        num_train_epochs=job["epochs"],
        per_device_train_batch_size=job["batch_size"],
        max_length=job["max_length"],
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    lora = peft.LoraConfig(r=job["rank"], lora_alpha=2 * job["rank"], target_modules="all-linear")
    trainer = trl.SFTTrainer(job["base_model"], config, train_dataset=rows, peft_config=lora)
    loss = trainer.train().training_loss
    trainer.save_model(out)
    print(f"mean loss {loss:.4f}")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
