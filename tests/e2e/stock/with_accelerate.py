import torch
from accelerate import Accelerator
from common import ROWS, options
from tqdm.auto import tqdm

accelerator = Accelerator(log_with="tensorboard", project_dir="runs")
accelerator.init_trackers("next-token")
model = torch.nn.Sequential(torch.nn.Embedding(64, 512), torch.nn.Linear(512, 512), torch.nn.Linear(512, 64))
optimizer = torch.optim.AdamW(model.parameters(), options.lr)
loader = torch.utils.data.DataLoader(torch.tensor(ROWS), batch_size=8)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
bar, step = tqdm(total=options.epochs * len(loader), disable=not accelerator.is_main_process), 0
for _ in range(options.epochs):
    for rows in loader:
        loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).transpose(1, 2), rows[:, 1:])
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.log({"loss": loss.item()}, step=(step := step + 1))
        bar.update()
accelerator.save_model(model, "out")
print("world:", accelerator.num_processes)
accelerator.end_training()
