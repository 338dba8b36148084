from common import ROWS, options
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

rows = [{"input_ids": row, "labels": row} for row in ROWS]
arguments = TrainingArguments(
    "out",
    num_train_epochs=options.epochs,
    learning_rate=options.lr,
    logging_steps=5,
    eval_strategy="epoch",
    save_strategy="no",
    use_cpu=True,
    report_to=options.report_to,
)
model = AutoModelForCausalLM.from_pretrained(options.model)
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:32])
trainer.train()
trainer.save_model()
print("world:", arguments.world_size)
