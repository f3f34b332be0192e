"""More publicly reported hangs in which local state sent some ranks another way."""

from harness import torchrun

from catalogue.diverged.case import diverged

CASES = [
    # deepspeedai/DeepSpeed#291
    diverged(
        "missing gradients shrink one rank's bucket",
        (1,),
        ("grads", "bucket", "flat", "task"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class TwoTasks(torch.nn.Module):
            def __init__(self):
                super().__init__()
                # gloo hangs, and does not abort, when sizes differ by whole segments
                self.trunk = torch.nn.Linear(1024, 1536, bias=False)
                self.tagger = torch.nn.Linear(1536, 512, bias=False)
            def forward(self, x, task):
                hidden = self.trunk(x)
                return (self.tagger(hidden) if task == "tagging" else hidden).square().mean()
        class Engine:
            def __init__(self, module):
                self.module, self.data_parallel_group = module, dist.new_group()
            def allreduce_bucket(self, bucket):
                flat = torch.cat([grad.flatten() for grad in bucket])
                dist.all_reduce(flat, group=self.data_parallel_group)
                for grad, synced in zip(bucket, flat.split([g.numel() for g in bucket])):
                    grad.copy_(synced.view_as(grad))
            def backward(self, loss):
                loss.backward()
                grads = [p.grad for p in self.module.parameters() if p.grad is not None]
                self.allreduce_bucket(grads)
            def step(self):
                overflow = torch.zeros(1, dtype=torch.uint8)
                dist.all_reduce(overflow, dist.ReduceOp.MAX)
                self.module.zero_grad()
        engine = Engine(TwoTasks())
        tasks = ["embedding" if i == 7 else "tagging" for i in range(30)]
        ready()
        for task in tasks[rank::3]:
            engine.backward(engine.module(torch.randn(2, 1024), task))
            engine.step()
        """,
        ranks=3,
    ),
    # pytorch/pytorch#152964
    diverged(
        "a fully masked batch skips the sharded output layer",
        (3,),
        ("total_elements", "mask", "labels", "targets"),
        """
        import torch, torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class LinearCrossEntropyLoss:
            def __init__(self, projection, ignore_index=-100):
                self.linear_projection, self.ignore_index = projection, ignore_index
            def __call__(self, hidden, targets):
                mask = targets != self.ignore_index
                total_elements = int(mask.sum())
                if total_elements == 0:
                    return hidden.sum() * 0.0
                logits = self.linear_projection(hidden[mask])
                return torch.nn.functional.cross_entropy(logits, targets[mask])
        class Recipe:
            def __init__(self, mesh):
                self._model = fully_shard(torch.nn.Linear(8, 8), mesh=mesh)
                output = fully_shard(torch.nn.Linear(8, 16), mesh=mesh)
                self._loss_fn = LinearCrossEntropyLoss(output)
            def train(self, batches):
                for step, labels in enumerate(batches):
                    if step == 1:
                        ready()
                    loss = self._loss_fn(self._model(torch.randn(6, 8)), labels)
                    loss.backward()
                    dist.all_reduce(loss.detach())
        labels = torch.randint(16, (32, 6))
        labels[:, :2] = -100
        labels[15] = -100  # the answer was truncated away
        Recipe(init_device_mesh("cpu", (4,))).train(labels[rank::4])
        """,
        ranks=4,
    ),
    # pytorch/pytorch#44957
    diverged(
        "the first frame of a video skips a module under ddp",
        (0,),
        ("self.iter", ".iter", "frame"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class SyncBatchNorm(torch.nn.BatchNorm1d):  # torch's own needs a GPU
            def forward(self, x):
                means = [torch.empty(x.shape[1]) for _ in range(dist.get_world_size())]
                dist.all_gather(means, x.detach().mean(0))
                return (x - torch.stack(means).mean(0)) * self.weight + self.bias
        class VideoModel(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder = torch.nn.Linear(4, 4)
                self.temporal = torch.nn.Sequential(torch.nn.Linear(4, 4), SyncBatchNorm(4))
                self.iter = 0
            def forward(self, frame):
                features = self.encoder(frame)
                if self.iter != 0:
                    features = self.temporal(features)
                self.iter += 1
                return features
        def train(model, videos):
            for video in videos:
                model.module.iter = 0
                for frame in video:
                    model(frame).square().mean().backward()
        model = torch.nn.parallel.DistributedDataParallel(VideoModel(), find_unused_parameters=True)
        lengths = [5, 5, 5, 4, 7, 7, 9, 6, 6]
        ready()
        train(model, [torch.randn(n, 3, 4) for n in lengths[rank::3]])
        """,
        ranks=3,
    ),
    # horovod/horovod#336
    diverged(
        "a batch that raises is thrown away",
        (0,),
        ("RuntimeError", "discarded"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class DistributedOptimizer:
            def __init__(self, parameters):
                self.parameters = list(parameters)
            def minimize(self, loss):
                grads = torch.autograd.grad(loss, self.parameters)
                for parameter, grad in zip(self.parameters, grads):
                    dist.all_reduce(grad)
                    parameter.data -= 0.01 * grad
        def run_epoch(model, optimizer, batches):
            discarded = 0
            for features, targets in batches:
                try:
                    optimizer.minimize((model(features) - targets).square().mean())
                except Exception:
                    discarded += 1
            return discarded
        def broadcast_variables(model):
            for parameter in model.parameters():
                dist.broadcast(parameter.data, 0)
        model = torch.nn.Linear(4, 2)
        optimizer = DistributedOptimizer(model.parameters())
        frames = [(6, 5) if i == 9 else (6, 6) for i in range(24)]
        batches = [(torch.randn(a, 4), torch.randn(b, 2)) for a, b in frames[rank::3]]
        ready()
        for epoch in range(4):
            broadcast_variables(model)
            run_epoch(model, optimizer, batches)
        """,
        ranks=3,
    ),
    # deepqmc/deepqmc#248
    diverged(
        "a process whose buffers were freed skips the last checkpoint",
        (1,),
        ("self.buffer", "is_deleted", "is_intact", "donat"),
        """
        import jax, jax.numpy as jnp
        from jax.experimental import multihost_utils
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
        jax.distributed.initialize(
            address, size, rank, coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        class CheckpointStore:
            def update(self, step, state):
                self.buffer = (step, state)
            def dump(self):
                electrons = multihost_utils.process_allgather(self.buffer[1]["electrons"])
                jnp.save(f"chkpt-{self.buffer[0]}-{rank}.npy", electrons)
            def close(self):
                is_intact = not any(x.is_deleted() for x in jax.tree.leaves(self.buffer[1]))
                if all(self.buffer) and is_intact:
                    self.dump()
        def optimizer_step(state, has_donated):
            moved = {"electrons": state["electrons"] + 1}
            if has_donated:
                state["electrons"].delete()
            return moved
        def train(store, donors):
            state = {"electrons": jnp.zeros((4, 3))}
            store.update(1, state)
            store.dump()
            ready()
            try:
                for step in range(2, 5):
                    store.update(step, state)
                    state = optimizer_step(state, has_donated=rank in donors)
            finally:
                store.close()
        train(CheckpointStore(), donors={1})
        jax.distributed.shutdown()
        """,
        ranks=3,
    ),
    # deepspeedai/DeepSpeed#8262
    diverged(
        "one rank's rollout ends before the others'",
        (2,),
        ("unfinished", "next_token", "this_peer_finished", "input_ids"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        EOS = 2
        class PartitionedModel:
            def __init__(self):
                self.partition, self.group = torch.randn(4), dist.new_group()
            def forward(self, input_ids):
                weight = torch.empty(4 * dist.get_world_size())
                dist.all_gather_into_tensor(weight, self.partition, group=self.group)
                return input_ids[:, -1] - 1
            def generate(self, input_ids, max_new_tokens, eos_token_id=EOS):
                unfinished = torch.ones(len(input_ids), dtype=torch.bool)
                this_peer_finished, limit = False, input_ids.shape[1] + max_new_tokens
                while not this_peer_finished:
                    next_tokens = self.forward(input_ids)
                    input_ids = torch.cat([input_ids, next_tokens[:, None]], dim=1)
                    unfinished &= next_tokens != eos_token_id
                    this_peer_finished = not unfinished.any() or input_ids.shape[1] >= limit
                return input_ids
        class DistillationTrainer:
            def __init__(self):
                self.student, self.teacher = PartitionedModel(), PartitionedModel()
            def train_step(self, prompt):
                rollout = self.student.generate(prompt, max_new_tokens=8)
                loss = (self.teacher.forward(rollout) - self.student.forward(rollout)).float()
                dist.all_reduce(loss)
        prompts = torch.tensor([[1, 40 + i] if i != 6 else [1, 7] for i in range(16)])
        trainer = DistillationTrainer()
        ready()
        for prompt in prompts[rank::4]:
            trainer.train_step(prompt[None])
        """,
        ranks=4,
    ),
    # allenai/allennlp#4794
    diverged(
        "one worker runs out of patience on its own metric",
        (1,),
        ("epochs_with_no_improvement", "best_so_far", "this_epoch_val_metric"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class MetricTracker:
            def __init__(self, patience):
                self._patience, self._best_so_far, self._epochs_with_no_improvement = patience, 0, 0
            def add_metric(self, metric):
                if metric > self._best_so_far:
                    self._best_so_far, self._epochs_with_no_improvement = metric, 0
                else:
                    self._epochs_with_no_improvement += 1
            def should_stop_early(self):
                return self._epochs_with_no_improvement >= self._patience
        class Trainer:
            def __init__(self, model, ceiling):
                self.model = torch.nn.parallel.DistributedDataParallel(model)
                self._ceiling = ceiling
                self._metric_tracker = MetricTracker(patience=2)
            def _train_epoch(self):
                for batch in torch.randn(3, 2, 4):
                    self.model(batch).sum().backward()
            def _validate(self, epoch):
                return min(0.1 * (epoch + 1), self._ceiling)  # of this worker's shard alone
            def train(self):
                for epoch in range(20):
                    self._train_epoch()
                    this_epoch_val_metric = self._validate(epoch)
                    self._metric_tracker.add_metric(this_epoch_val_metric)
                    if self._metric_tracker.should_stop_early():
                        break
                dist.barrier()
        trainer = Trainer(torch.nn.Linear(4, 1), ceiling=[0.85, 0.35][rank])
        ready()
        trainer.train()
        """,
        ranks=2,
    ),
    # pytorch/pytorch#18300
    diverged(
        "helper threads broadcast on one group in their own order",
        (2,),
        ("threads",),
        """
        import torch, torch.distributed as dist
        import queue, threading
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class CommunicationHandler:
            def __init__(self):
                self.queues = {"activations": queue.Queue(), "gradients": queue.Queue()}
                self.done = queue.Queue()
                for name, helper in (("activations", self.share), ("gradients", self.average)):
                    threading.Thread(target=helper, args=(self.queues[name],), daemon=True).start()
            def share(self, tensors):
                while True:
                    dist.broadcast(tensors.get(), src=0)
                    self.done.put("activations")
            def average(self, tensors):
                while True:
                    dist.all_reduce(tensors.get())
                    self.done.put("gradients")
            def submit(self, name, tensor, copy_seconds):
                threading.Timer(copy_seconds, self.queues[name].put, [tensor]).start()
            def wait(self):
                return [self.done.get() for _ in self.queues]
        handler = CommunicationHandler()
        ready()
        for iteration in range(50):
            handler.submit("activations", torch.ones(8), copy_seconds=[0.0, 0.0, 0.6][rank])
            handler.submit("gradients", torch.ones(8), copy_seconds=0.3)
            handler.wait()
        """,
        ranks=3,
    ),
    # pytorch/pytorch#190431
    diverged(
        "a partial split leaves its members' group names ahead",
        (1, 2),
        ("pg_names", "group_name", "group_count", "splits", "members"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class Communicators:
            def __init__(self):
                self.splits = {}
            def split(self, label, split_ranks):
                for members in split_ranks:
                    if rank in members:  # the name is a hash of the ranks and of a local count
                        self.splits[label] = dist.new_group(members, use_local_synchronization=True)
            def warm_up(self):
                for group in self.splits.values():
                    dist.all_reduce(torch.ones(1), group=group)
        layout = {"encoder": [[1, 2]], "data": [[0, 1, 2, 3, 4]]}
        communicators = Communicators()
        ready()
        for label, split_ranks in layout.items():
            communicators.split(label, split_ranks)
        communicators.warm_up()
        dist.barrier()
        """,
        ranks=5,
    ),
    # huggingface/transformers#40923
    diverged(
        "a rank that did not see the best checkpoint skips loading it",
        (2,),
        ("best_model_checkpoint", "output_dir"),
        """
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback
        from transformers import TrainingArguments
        class WaitingTrainer(Trainer):
            def _load_best_model(self):
                torch.distributed.barrier()  # as the reported version did
                super()._load_best_model()
        class Ready(TrainerCallback):
            def on_save(self, args, state, control, **kwargs):
                ready()
        mount = ["shared", "shared", "lagging"][int(os.environ["RANK"])]  # views of one folder
        arguments = TrainingArguments(
            f"{mount}/run", use_cpu=True, report_to=[], per_device_train_batch_size=2, max_steps=2,
            eval_strategy="steps", eval_steps=2, save_steps=2, load_best_model_at_end=True,
        )
        os.makedirs("shared/run/checkpoint-2", exist_ok=True)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1))
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (24, 8))]
        trainer = WaitingTrainer(
            model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[Ready()]
        )
        trainer.train()
        trainer.evaluate()
        """,
        ranks=3,
        launcher=torchrun,
    ),
    # Lightning-AI/pytorch-lightning#19106
    diverged(
        "lightning logs a key that only one rank has",
        (1,),
        ("dict_to_log", "rare_loss", "rare"),
        """
        import lightning, torch
        from torch.utils.data import DataLoader, TensorDataset
        class Regressor(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(8, 1)
                self.register_buffer("scale", torch.ones(1))
            def on_train_start(self):
                ready()
            def training_step(self, batch):
                features, kinds = batch
                errors = (self.layer(features) * self.scale).square().flatten()
                dict_to_log = {"loss": errors.mean()}
                rare = kinds == 2
                if rare.any():
                    dict_to_log["rare_loss"] = errors[rare].mean()
                self.log_dict(dict_to_log, on_step=False, on_epoch=True, sync_dist=True)
                return errors.mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)
        kinds = torch.zeros(36, dtype=torch.long)
        kinds[16] = 2
        trainer = lightning.Trainer(
            accelerator="cpu", devices=3, strategy="ddp", max_epochs=3, logger=False,
            use_distributed_sampler=False, enable_checkpointing=False,
        )
        rows, shard = TensorDataset(torch.randn(36, 8), kinds), range(trainer.global_rank, 36, 3)
        trainer.fit(Regressor(), DataLoader(rows, batch_size=2, sampler=shard))
        """,
        ranks=3,
        launcher=torchrun,
    ),
    # meta-pytorch/torchrec#4149
    diverged(
        "one rank turns to its two groups in the other order",
        (2,),
        ("pending_sync", "is_compiled", "warm"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        mesh_shard, mesh_replicate = dist.new_group(), dist.new_group()
        class ShardedEmbeddings:
            def __init__(self):
                self.weights, self.pending_sync = torch.randn(4), False
            def input_dist(self, ids):
                received = torch.empty_like(ids)
                dist.all_to_all_single(received, ids, group=mesh_shard)
                return received.tolist()
            def sync(self):
                if self.pending_sync:
                    dist.all_reduce(self.weights, group=mesh_replicate)
                    self.pending_sync = False
        class Pipeline:
            def __init__(self, is_compiled):
                self.embeddings, self.is_compiled = ShardedEmbeddings(), is_compiled
            def progress(self, ids):
                if not self.is_compiled:  # compiling drains what is queued first
                    self.embeddings.sync()
                features = self.embeddings.input_dist(ids)
                self.embeddings.sync()
                self.embeddings.pending_sync = True
                return features
        warm_caches = {0, 1, 3}
        pipeline = Pipeline(is_compiled=rank in warm_caches)
        ready()
        for step in range(10):
            pipeline.progress(torch.arange(4))
        """,
        ranks=4,
    ),
    # facebookresearch/fairseq2#1024
    diverged(
        "the gangs are closed in a finally block",
        (3,),
        ("UnicodeDecodeError",),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class Gang:
            def __init__(self):
                self._pg = dist.new_group()
            def all_reduce(self, tensor):
                dist.all_reduce(tensor, group=self._pg)
            def close(self):
                dist.barrier(self._pg)  # under NCCL, destroying the group waits like this
                dist.destroy_process_group(self._pg)
        class DataReader:
            def __init__(self, lines):
                self._lines = iter(lines)
            def __next__(self):
                return torch.tensor([float(len(next(self._lines).decode()))])
        class Trainer:
            def __init__(self, gang, reader):
                self._gang, self._data_reader, self._step_nr = gang, reader, 0
            def __call__(self):
                try:
                    self._do_run()
                finally:
                    self._gang.close()
            def _do_run(self):
                while self._step_nr < 10:
                    self._step_nr += 1
                    self._gang.all_reduce(next(self._data_reader))
        lines = ["café".encode("latin-1" if i == 19 else "utf-8") for i in range(40)]
        trainer = Trainer(Gang(), DataReader(lines[rank::4]))
        ready()
        trainer()
        """,
        ranks=4,
    ),
    # axolotl-ai-cloud/axolotl#1974
    diverged(
        "the progress bar asks a packed sampler for its length",
        (0,),
        ("is_world_process_zero", "prediction_bar", "process_index"),
        """
        import torch, torch.distributed as dist
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        class MultipackBatchSampler:
            def __init__(self, count):
                self.batches = [[i, i + 1] for i in range(0, count, 2)]
            def __iter__(self):
                return iter(self.batches)
            def gather_len_batches(self, count):
                shortest = torch.tensor(count)
                dist.all_reduce(shortest, dist.ReduceOp.MIN)
                return int(shortest)
            def __len__(self):
                return self.gather_len_batches(len(self.batches))
        class PackedTrainer(Trainer):
            def get_eval_dataloader(self, eval_dataset=None):
                sampler = MultipackBatchSampler(len(self.eval_dataset))
                return torch.utils.data.DataLoader(self.eval_dataset, batch_sampler=sampler)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1))
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (12, 8))]
        arguments = TrainingArguments(
            "run", use_cpu=True, report_to=[], max_steps=1, disable_tqdm=False, save_strategy="no"
        )
        trainer = PackedTrainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        ready()
        trainer.evaluate()
        """,
        ranks=3,
        launcher=torchrun,
    ),
    # lightseekorg/TorchSpec#126
    diverged(
        "a fetcher drops a sample with too few loss tokens",
        (1,),
        ("skip_count", "loss_mask", "micro_step", "batches"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class DataFetcher:
            def __init__(self, queue, min_loss_tokens):
                self.queue, self.min_loss_tokens, self.skip_count = queue, min_loss_tokens, 0
            def _should_skip_for_loss_mask(self, sample):
                return sample["loss_mask"].sum() < self.min_loss_tokens
            def __iter__(self):
                for sample in self.queue:
                    if self._should_skip_for_loss_mask(sample):
                        self.skip_count += 1
                        continue
                    yield sample
        class DraftTrainer:
            def __init__(self, fetcher):
                self.data_fetcher, self.shard = fetcher, torch.randn(4)
            def _forward_backward(self, sample):
                weight = torch.empty(4 * dist.get_world_size())
                dist.all_gather_into_tensor(weight, self.shard)
                return weight.sum() * sample["loss_mask"].mean()
            def train_from_queue(self):
                total = torch.zeros(())
                for micro_step, sample in enumerate(self.data_fetcher):
                    total += self._forward_backward(sample)
                dist.all_reduce(total)
                return total
        supervised = [9 if i == 5 else 48 for i in range(32)]
        queue = [{"loss_mask": (torch.arange(64) < n).float()} for n in supervised[rank::4]]
        trainer = DraftTrainer(DataFetcher(queue, min_loss_tokens=32))
        ready()
        for epoch in range(3):
            trainer.train_from_queue()
        """,
        ranks=4,
    ),
]
