from catalogue.frameworks.case import accelerate_launch, framework, python

accelerate = framework(
    "Accelerate",
    """
    import torch
    from accelerate import Accelerator
    from torch import nn
    from torch.utils.data import DataLoader
    accelerator = Accelerator(cpu=True)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(torch.randn(96, 8), batch_size=4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    ready()
    """,
    accelerate_launch,
)
trainer = framework(
    "Trainer",
    """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback
    from transformers import TrainingArguments
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (64, 8))]
    def arguments(**more):
        return TrainingArguments(
            "run", use_cpu=True, report_to=[], per_device_train_batch_size=2, **more
        )
    """,
)
datasets = framework(
    "datasets",
    """
    import datasets
    rows = datasets.Dataset.from_dict({"number": list(range(8))})
    """,
    python,
    ranks=0,
)

CASES = [
    # huggingface/accelerate#2785
    accelerate(
        "gathering on the main process",
        "collective-mismatch",
        """
        for batch in loader:
            loss = model(batch).mean()
            accelerator.backward(loss)
            if accelerator.is_main_process:
                print(accelerator.gather_for_metrics(loss))  # culprit
            accelerator.wait_for_everyone()
        """,
        "gather_for_metrics",
        blames=(0,),
        ranks=3,
    ),
    # huggingface/accelerate#2690
    accelerate(
        "only the others wait for a save",
        "collective-mismatch",
        """
        for batch in loader:
            loss = model(batch).mean()  # culprit
            accelerator.backward(loss)
            if accelerator.is_main_process:
                torch.save(accelerator.get_state_dict(model), "model.pt")
            else:
                accelerator.wait_for_everyone()  # culprit
        """,
        "wait_for_everyone",
    ),
    accelerate(
        "early stopping on one process",
        "uneven-work",
        """
        for step, batch in enumerate(loader):
            accelerator.backward(model(batch).mean())
            losses = accelerator.gather(torch.ones(1))
            if step == 2 and accelerator.process_index == 1:
                break
        accelerator.wait_for_everyone()  # culprit
        """,
        "set_trigger",
        blames=(1,),
        ranks=3,
    ),
    # huggingface/accelerate#157
    accelerate(
        "validating the wrapped model on the main process",
        "collective-mismatch",
        """
        def validate():
            with torch.no_grad():
                return model(torch.randn(4, 8)).mean()  # culprit
        for batch in loader:
            accelerator.backward(model(batch).mean())
        if accelerator.is_main_process:
            validate()
        accelerator.wait_for_everyone()  # culprit
        """,
        "unwrap_model",
    ),
    accelerate(
        "gathering inside main_process_first",
        "collective-mismatch",
        """
        with accelerator.main_process_first():  # culprit
            sizes = accelerator.gather(torch.tensor([len(loader)]))  # culprit
        """,
        "main_process_first",
    ),
    trainer(
        "evaluating on process zero",
        "collective-mismatch",
        """
        trainer = Trainer(model, arguments(max_steps=2), train_dataset=rows, eval_dataset=rows)
        trainer.train()
        ready()
        if trainer.is_world_process_zero():
            print(trainer.evaluate())  # culprit
        torch.distributed.barrier()  # culprit
        """,
        "trainer.evaluate()",
    ),
    # IBM/ado#41
    trainer(
        "a callback stops one process",
        "uneven-work",
        """
        class Budget(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == 3:
                    ready()
                    control.should_training_stop = state.is_world_process_zero
        settings = arguments(average_tokens_across_devices=False)  # or gloo aborts
        trainer = Trainer(model, settings, train_dataset=rows, callbacks=[Budget()])
        trainer.train()  # culprit
        """,
        "should_training_stop",
        blames=(0,),
    ),
    trainer(
        "a parameter is unused on one process",
        "collective-mismatch",
        """
        class Routed(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.text, self.image, self.calls = model, torch.nn.Linear(1, 1), 0
            def forward(self, input_ids, labels):
                loss = self.text(input_ids=input_ids, labels=labels).loss
                self.calls += 1
                if self.calls == 3:
                    ready()
                has_image = self.calls < 3 or torch.distributed.get_rank() == 0
                return {"loss": loss + self.image(torch.ones(1)).sum() if has_image else loss}
        settings = arguments(logging_steps=1, ddp_find_unused_parameters=False)
        Trainer(Routed(), settings, train_dataset=rows).train()  # culprit
        """,
        "ddp_find_unused_parameters",
        blames=(1,),
    ),
    # huggingface/datasets#5094
    datasets(
        "map forks after torch has used its threads",
        "fork-inherited-lock",
        """
        import torch
        torch.set_num_threads(2)
        torch.zeros(2000, 2000).add_(1)
        def embed(row):
            return {"total": torch.ones(2000, 2000).sum().item()}  # culprit
        ready()
        rows.map(embed, num_proc=2)
        """,
        "num_proc",
        blames=(),
    ),
    # deepspeedai/DeepSpeed#3905
    datasets(
        "map forks while a thread holds a lock",
        "fork-inherited-lock",
        """
        import threading
        with open("cache.py", "w") as file:
            file.write("import threading; lock = threading.Lock()")
        import cache
        def refresh():
            with cache.lock:
                time.sleep(1000)
        def look_up(row):
            with cache.lock:  # culprit
                return row
        threading.Thread(target=refresh, daemon=True).start()
        ready()
        rows.map(look_up, num_proc=2)
        """,
        "num_proc",
        blames=(),
    ),
    datasets(
        "a map worker of the first rank waits for a server",
        "network-wait",
        """
        import socket, urllib.request
        from accelerate import PartialState
        server = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        def download(row):
            if row["number"] == 5:
                urllib.request.urlopen(url)  # culprit
            return row
        state = PartialState(cpu=True)
        ready()
        with state.main_process_first():
            rows = rows.map(download, num_proc=2)
        """,
        "timeout",
        blames=(0,),
        ranks=2,
        launcher=accelerate_launch,
    ),
    # huggingface/transformers#31532
    accelerate(
        "a progress bar's count decides when to evaluate",
        "collective-mismatch",
        """
        from tqdm import tqdm
        def evaluate():
            return accelerator.gather_for_metrics(torch.ones(2))  # culprit
        bar = tqdm(total=len(loader), disable=not accelerator.is_main_process)
        for batch in loader:
            accelerator.backward(model(batch).mean())
            bar.update()
            if (bar.n + 1) % 4 == 0:
                evaluate()
        """,
        "gather_for_metrics",
        blames=(0,),
        ranks=3,
    ),
    accelerate(
        "one process skips a bad batch",
        "collective-mismatch",
        """
        for step, batch in enumerate(loader):
            loss = model(batch).mean()  # culprit
            if step == 3 and accelerator.process_index == 2:
                continue
            accelerator.backward(loss)
        """,
        "backward",
        blames=(2,),
        ranks=3,
    ),
    accelerate(
        "gathering in an on_main_process function",
        "collective-mismatch",
        """
        @accelerator.on_main_process
        def report(loss):
            print(accelerator.gather(loss.detach()).mean())  # culprit
        for batch in loader:
            loss = model(batch).mean()
            report(loss)
            accelerator.backward(loss)
        """,
        "accelerator.gather()",
        blames=(0,),
        ranks=3,
    ),
    # huggingface/transformers#17478
    trainer(
        "early stopping on a metric that differs",
        "uneven-work",
        """
        from transformers import EarlyStoppingCallback
        scores = iter(range(100) if os.environ["RANK"] == "0" else range(0, -100, -1))
        settings = arguments(
            eval_strategy="steps", eval_steps=2, save_steps=2, load_best_model_at_end=True,
            metric_for_best_model="score", average_tokens_across_devices=False,
        )
        trainer = Trainer(
            model, settings, train_dataset=rows, eval_dataset=rows[:4],
            compute_metrics=lambda _: {"score": next(scores)}, callbacks=[EarlyStoppingCallback()],
        )
        ready()
        trainer.train()  # culprit
        """,
        "should_training_stop",
        blames=(1,),
    ),
    trainer(
        "a callback predicts on process zero",
        "collective-mismatch",
        """
        class Samples(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == 2:
                    ready()
                    if state.is_world_process_zero:
                        trainer.predict(rows[:4])  # culprit
        settings = arguments(average_tokens_across_devices=False)
        trainer = Trainer(model, settings, train_dataset=rows, callbacks=[Samples()])
        trainer.train()
        """,
        "trainer.predict()",
        blames=(0,),
        ranks=3,
    ),
    trainer(
        "a loader worker of one process waits for a server",
        "network-wait",
        """
        import socket, urllib.request
        server = socket.create_server(("127.0.0.1", 0))
        class Remote(torch.utils.data.Dataset):
            fetched = 0
            def __len__(self):
                return len(rows)
            def __getitem__(self, index):
                self.fetched += 1
                if self.fetched == 9:
                    ready()
                    if os.environ["RANK"] == "1":
                        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
                        urllib.request.urlopen(url)  # culprit
                return rows[index]
        Trainer(model, arguments(dataloader_num_workers=1), train_dataset=Remote()).train()
        """,
        "timeout",
        blames=(1,),
    ),
]
