import lightning
import torch
from common import ROWS, options
from lightning.pytorch.loggers import CSVLogger


class NextToken(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Embedding(64, 512), torch.nn.Linear(512, 512), torch.nn.Linear(512, 64)
        )

    def loss_of(self, rows):
        return torch.nn.functional.cross_entropy(self.net(rows[:, :-1]).transpose(1, 2), rows[:, 1:])

    def training_step(self, rows):
        self.log("loss", loss := self.loss_of(rows))
        return loss

    def validation_step(self, rows):
        self.log("val_loss", self.loss_of(rows), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), options.lr)


loader = torch.utils.data.DataLoader(torch.tensor(ROWS), batch_size=8)
trainer = lightning.Trainer(
    max_epochs=options.epochs,
    log_every_n_steps=3,
    num_nodes=options.nodes,
    strategy="ddp" if options.nodes > 1 else "auto",
    logger=CSVLogger(".") if options.report_to == "csv" else True,
)
trainer.fit(NextToken(), loader, loader)
print("world:", trainer.world_size)
