from catalogue.frameworks.case import framework, python

lightning = framework(
    "Lightning",
    """
    import lightning, torch
    from torch.utils.data import DataLoader, IterableDataset
    class Base(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)
        def on_train_start(self):
            ready()
        def training_step(self, batch):
            return self.layer(batch).mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)
    loader = DataLoader(torch.randn(32, 8), batch_size=4)
    def new_trainer(strategy="ddp", max_epochs=3, **more):
        return lightning.Trainer(
            accelerator="cpu", devices=2, strategy=strategy, max_epochs=max_epochs, logger=False,
            **more,
        )
    """,
    python,
)
fabric = framework(
    "Fabric",
    """
    import lightning, torch
    fabric = lightning.Fabric(accelerator="cpu", devices=3)
    fabric.launch()
    model = fabric.setup(torch.nn.Linear(8, 1))
    ready()
    """,
    python,
    ranks=3,
)

CASES = [
    lightning(
        "logging with sync_dist on rank zero",
        "collective-mismatch",
        """
        class Model(Base):
            def on_train_batch_end(self, outputs, *_):
                if self.trainer.is_global_zero:
                    self.log("loss", outputs["loss"], sync_dist=True)  # culprit
        new_trainer().fit(Model(), loader)  # culprit
        """,
        "rank_zero_only=True",
    ),
    # Lightning-AI/pytorch-lightning#12012
    lightning(
        "saving a checkpoint on rank zero",
        "collective-mismatch",
        """
        class Snapshot(lightning.Callback):
            @lightning.pytorch.utilities.rank_zero_only
            def on_train_batch_end(self, trainer, *_):
                trainer.save_checkpoint("latest.ckpt")  # culprit
        trainer = new_trainer()
        trainer.callbacks.append(Snapshot())
        trainer.fit(Base(), loader)  # culprit
        """,
        "trainer.save_checkpoint()",
    ),
    lightning(
        "uneven shards of an iterable dataset",
        "uneven-work",
        """
        class Shard(IterableDataset):
            def __iter__(self):
                return iter(torch.randn(12 + 8 * torch.distributed.get_rank(), 8))
        new_trainer().fit(Base(), DataLoader(Shard(), batch_size=4))  # culprit
        """,
        "limit_train_batches",
    ),
    # Lightning-AI/pytorch-lightning#4529
    lightning(
        "computing a metric on rank zero",
        "collective-mismatch",
        """
        import torchmetrics
        class Model(Base):
            def setup(self, stage):
                self.mean = torchmetrics.MeanMetric()
            def on_train_batch_end(self, outputs, *_):
                self.mean.update(outputs["loss"])
                if self.global_rank == 0:
                    print(self.mean.compute())  # culprit
        new_trainer("ddp_fork").fit(Model(), loader)  # culprit
        """,
        "sync_on_compute",
    ),
    # talmolab/sleap-nn#437
    lightning(
        "a callback returns before its barrier",
        "collective-mismatch",
        """
        class Plot(lightning.Callback):
            def on_train_epoch_end(self, trainer, module):
                if not trainer.is_global_zero:
                    return
                trainer.strategy.barrier()  # it returns, matched with ModelCheckpoint's
        trainer = new_trainer()
        trainer.callbacks.append(Plot())
        trainer.fit(Base(), loader)  # culprit
        """,
        "trainer.strategy.barrier()",
    ),
    fabric(
        "saving on rank zero",
        "collective-mismatch",
        """
        for step in range(3):
            fabric.backward(model(torch.ones(8)).sum())
            if fabric.is_global_zero:
                fabric.save("model.ckpt", {"model": model})  # culprit
        """,
        "fabric.save()",
        blames=(0,),
    ),
]
