from common import ROWS, options
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

rows = Dataset.from_dict({"text": [" ".join(map(str, row[:12])) for row in ROWS]})
arguments = SFTConfig(
    "out",
    num_train_epochs=options.epochs,
    learning_rate=options.lr,
    save_strategy="no",
    use_cpu=True,
    bf16=False,
)
trainer = SFTTrainer(options.model, arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
print("world:", arguments.world_size)
