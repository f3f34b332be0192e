"""Publicly reported hangs in which local state sent some ranks another way."""

from harness import torchrun

from catalogue.diverged.case import diverged
from catalogue.frameworks.case import accelerate_launch

CASES = [
    # verl-project/verl#6176
    diverged(
        "dynamic batching gives one rank fewer micro-batches",
        (3,),
        ("micro_batches", "seq_lens", "total_tokens"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        def prepare_dynamic_batch(seq_lens, max_token_len, dp_group=None):
            total_tokens = sum(seq_lens)
            count = torch.tensor(-(-total_tokens // max_token_len))
            if dp_group is not None:
                dist.all_reduce(count, dist.ReduceOp.MAX, dp_group)
            return [seq_lens[i :: int(count)] for i in range(count)]
        class Actor:
            def __init__(self):
                self.shard, self.max_token_len = torch.randn(4), 512
            def _forward_micro_batch(self, micro_batch):
                weight = torch.empty(4 * dist.get_world_size())
                dist.all_gather_into_tensor(weight, self.shard)
                return weight.sum() * sum(micro_batch)
            def compute_log_prob(self, data):
                micro_batches = prepare_dynamic_batch(data["seq_lens"], self.max_token_len)
                log_probs = []
                for micro_batch in micro_batches:
                    log_probs.append(self._forward_micro_batch(micro_batch))
                return torch.stack(log_probs)
        class Worker:
            actor = Actor()
            def step(self, data):
                entropy = self.actor.compute_log_prob(data).mean()
                dist.all_reduce(entropy)
        lengths = [300, 410, 350, 120, 380, 290, 400, 310, 360, 330, 270, 280, 250, 300, 340, 190]
        ready()
        for _ in range(5):
            Worker().step({"seq_lens": lengths[rank::4]})
        """,
        ranks=4,
    ),
    # flashinfer-ai/flashinfer#3573
    diverged(
        "leaving the tuning context syncs during an exception",
        (2,),
        ("ValueError",),
        """
        import torch, torch.distributed as dist
        import contextlib
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class AutoTuner:
            def __init__(self):
                self.is_tuning_mode, self.profiling_cache = False, {}
            def choose_one(self, op, tokens):
                tactics = [tile for tile in (8, 16, 32) if tile <= tokens]
                self.profiling_cache[op, tokens] = min(tactics, key=lambda tile: tokens % tile)
            def sync_cache(self, process_group):
                box = [self.profiling_cache]
                dist.broadcast_object_list(box, 0, process_group)
                self.profiling_cache.update(box[0])
        tuner = AutoTuner()
        @contextlib.contextmanager
        def autotune(process_group=None):
            tuner.is_tuning_mode = True
            try:
                yield
            finally:
                tuner.is_tuning_mode = False
                tuner.sync_cache(process_group)
        def fused_moe(tokens_per_rank):
            tuner.choose_one("fused_moe", tokens_per_rank[rank])
            dist.all_reduce(torch.ones(8))
        def warm_up(routings):
            with autotune():
                for routing in routings:
                    fused_moe(routing)
        ready()
        warm_up([(64, 64, 64, 64), (40, 24, 32, 32), (30, 18, 3, 13), (8, 8, 8, 8)])
        """,
        ranks=4,
    ),
    # lyuwenyu/RT-DETR#684
    diverged(
        "a batch without targets leaves the denoising embedding unused",
        (1,),
        ("max_gt_num", "num_gts", "targets", "denoising"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        def get_denoising_group(targets, class_embed):
            num_gts = [len(target["labels"]) for target in targets]
            max_gt_num = max(num_gts)
            if max_gt_num == 0:
                return None
            return class_embed(torch.cat([target["labels"] for target in targets]))
        class Decoder(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.denoising_class_embed = torch.nn.Embedding(5, 4)
                self.head = torch.nn.Linear(4, 4)
            def forward(self, queries, targets):
                denoising = get_denoising_group(targets, self.denoising_class_embed)
                if denoising is not None:
                    queries = torch.cat([denoising, queries])
                return self.head(queries)
        def reduce_dict(loss_dict):
            gathered = [None] * dist.get_world_size()
            dist.all_gather_object(gathered, {name: v.item() for name, v in loss_dict.items()})
            return gathered
        def train_one_epoch(model, loader):
            for samples, targets in loader:
                loss_dict = {"loss_vfl": model(samples, targets).square().mean()}
                sum(loss_dict.values()).backward()
                reduce_dict(loss_dict)
        model = torch.nn.parallel.DistributedDataParallel(Decoder())
        boxes = [0 if i == 13 else 1 + i % 4 for i in range(30)]
        loader = [(torch.randn(3, 4), [{"labels": torch.arange(n)}]) for n in boxes[rank::3]]
        ready()
        train_one_epoch(model, loader)
        """,
        ranks=3,
    ),
    # PaddlePaddle/Paddle#68847
    diverged(
        "only the holders of a tensor create its group",
        (2,),
        ("process_ids", "src_mesh", "_groups", "group_count"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class Mesh:
            def __init__(self, process_ids):
                self.process_ids = process_ids
        class Resharder:
            def __init__(self):
                self._groups = {}
            def new_process_group(self, ranks):
                key = tuple(ranks)
                if key not in self._groups:
                    self._groups[key] = dist.new_group(ranks)
                return self._groups[key]
            def reshard(self, tensor, src_mesh):
                if rank not in src_mesh.process_ids:
                    return None
                group = self.new_process_group(src_mesh.process_ids)
                pieces = [torch.empty_like(tensor) for _ in src_mesh.process_ids]
                dist.all_gather(pieces, tensor, group=group)
                return torch.cat(pieces)
        def build_program(resharder, placements):
            return {name: resharder.reshard(torch.ones(2), mesh) for name, mesh in placements}
        everyone = Mesh([0, 1, 2, 3])
        ready()
        build_program(Resharder(), [("expert.weight", Mesh([2])), ("gate.weight", everyone)])
        dist.barrier()
        """,
        ranks=4,
    ),
    # sgl-project/sglang#30760
    diverged(
        "a full batch ends the walk of the queue on one rank",
        (1,),
        ("batch_is_full", "available_size", "free_slots", "can_run"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class TokenPool:
            def __init__(self, free_slots):
                self.free_slots = free_slots
            def available_size(self):
                return self.free_slots
        class RadixCache:
            def __init__(self):
                self.tp_group = dist.new_group()
            def check_prefetch_progress(self, rid):
                unfinished = torch.zeros(2, dtype=torch.int)
                dist.all_reduce(unfinished, dist.ReduceOp.MAX, self.tp_group)
                return not unfinished.any()
        class Scheduler:
            def __init__(self, pool):
                self.pool, self.tree_cache, self.waiting_queue = pool, RadixCache(), []
            def recv_requests(self, tick):
                box = [[f"req-{tick}-{i}" for i in range(1 + tick)] if rank == 0 else None]
                dist.broadcast_object_list(box, 0, self.tree_cache.tp_group)
                return box[0]
            def get_new_batch_prefill(self):
                can_run, self.batch_is_full = [], False
                for rid in self.waiting_queue:
                    if 64 * (len(can_run) + 1) > self.pool.available_size():
                        self.batch_is_full = True
                    if self.batch_is_full:
                        break
                    if self.tree_cache.check_prefetch_progress(rid):
                        can_run.append(rid)
                self.waiting_queue = [rid for rid in self.waiting_queue if rid not in can_run]
                return can_run
            def event_loop(self):
                for tick in range(100):
                    self.waiting_queue += self.recv_requests(tick)
                    self.cur_batch = self.get_new_batch_prefill()
        scheduler = Scheduler(TokenPool([330, 310, 326, 334][rank]))  # after uneven evictions
        ready()
        scheduler.event_loop()
        """,
        ranks=4,
    ),
    # NVIDIA/Megatron-LM#3401
    diverged(
        "a dense stage sizes the loss tracker without the extra layers",
        (0,),
        ("values", "tracker", "TRACKER"),
        """
        import torch, torch.distributed as dist
        from types import SimpleNamespace
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        WIDTH = 2**18  # gloo hangs, and does not abort, when sizes differ by whole segments
        TRACKER = {}
        config = SimpleNamespace(num_layers=12, mtp_num_layers=3, moe_layer_freq=[0] * 4 + [1] * 8)
        pp_group = dist.new_group()
        def save_to_tracker(name, loss, layer, num_layers):
            if name not in TRACKER:
                TRACKER[name] = {"values": torch.zeros(num_layers, WIDTH)}
            TRACKER[name]["values"][layer] += loss
        def forward(layers):
            for layer in layers:
                if config.moe_layer_freq[layer]:
                    depth = config.num_layers + config.mtp_num_layers
                    save_to_tracker("load_balancing_loss", 0.1, layer, depth)
        def reduce_tracker(track_names):
            for name in track_names:
                values = TRACKER[name]["values"]
                dist.all_reduce(values, group=pp_group)
        def track_moe_metrics(track_names, num_layers, force_initialize):
            if force_initialize:
                for name in track_names:
                    TRACKER.setdefault(name, {"values": torch.zeros(num_layers, WIDTH)})
            reduce_tracker(track_names)
        ready()
        for iteration in range(5):
            forward(range(4 * rank, 4 * rank + 4))
            track_moe_metrics(["load_balancing_loss"], config.num_layers, force_initialize=True)
            dist.barrier()
        """,
        ranks=3,
    ),
    # vllm-project/vllm#44954
    diverged(
        "a sequence near the length limit skips the drafter",
        (0,),
        ("fits_in_drafter", "max_seq_len"),
        """
        import torch, torch.distributed as dist
        from types import SimpleNamespace
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        dp_group, ep_group = dist.new_group(), dist.new_group()
        def coordinate_batch_across_dp(num_tokens):
            counts = torch.zeros(dist.get_world_size(), dtype=torch.int)
            counts[rank] = num_tokens
            dist.all_reduce(counts, group=dp_group)
            return int(counts.max())
        def moe_forward(hidden):
            routed = torch.empty(dist.get_world_size() * len(hidden))
            dist.all_gather_into_tensor(routed, hidden, group=ep_group)
            return routed[: len(hidden)]
        class Drafter:
            def propose(self, hidden, count):
                return [moe_forward(hidden).argmax() for _ in range(count)]
        class ModelRunner:
            def __init__(self):
                self.drafter, self.max_model_len, self.num_spec_tokens = Drafter(), 2048, 3
            def execute_model(self, metadata):
                hidden = moe_forward(torch.randn(coordinate_batch_across_dp(metadata.num_tokens)))
                needed = metadata.max_seq_len + self.num_spec_tokens
                input_fits_in_drafter = needed <= self.max_model_len
                if input_fits_in_drafter:
                    self.draft_token_ids = self.drafter.propose(hidden, self.num_spec_tokens)
                return hidden
        def run_busy_loop(runner, prompt_len):
            for step in range(40):
                runner.execute_model(SimpleNamespace(num_tokens=4, max_seq_len=prompt_len + step))
        ready()
        run_busy_loop(ModelRunner(), prompt_len=[2040, 311, 87][rank])
        """,
        ranks=3,
    ),
    # huggingface/accelerate#2258
    diverged(
        "a process that skips bad batches ends its epoch early",
        (0,),
        ("skipped", "completed_steps", "is_bad"),
        """
        import torch
        from accelerate import Accelerator
        from torch.utils.data import DataLoader
        accelerator = Accelerator(cpu=True)
        rows = torch.randn(72, 8)
        rows[25] = float("nan")
        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        loader = DataLoader(rows, batch_size=4)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        def is_bad(batch):
            return not batch.isfinite().all()
        def train(epochs):
            completed_steps = skipped = 0
            for epoch in range(epochs):
                for batch in loader:
                    if is_bad(batch):
                        skipped += 1
                        continue
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
                    completed_steps += 1
                accelerator.wait_for_everyone()
                accelerator.print(epoch, completed_steps, skipped)
        ready()
        train(3)
        """,
        ranks=3,
        launcher=accelerate_launch,
    ),
    # Tencent-Hunyuan/UniRL#410
    diverged(
        "a background save shares the memoized group",
        (1,),
        ("threads",),
        """
        import torch, torch.distributed as dist
        import functools
        from concurrent.futures import ThreadPoolExecutor
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        @functools.cache
        def init_gloo_group():
            return dist.new_group(backend="gloo")
        class Backend:
            def __init__(self, staging_seconds):
                self.executor, self.staging_seconds = ThreadPoolExecutor(1), staging_seconds
            def _write(self, state, process_group):
                time.sleep(self.staging_seconds)
                plans = [None] * dist.get_world_size()
                dist.all_gather_object(plans, list(state), group=process_group)
                torch.save(state, f"shard-{rank}.pt")
            def save_async(self, state):
                self.pending = self.executor.submit(self._write, state, init_gloo_group())
        class TextEncoder:
            def embed(self, prompts):
                time.sleep(0.3)  # moving the weights to the device
                dist.barrier(group=init_gloo_group())
                return torch.randn(len(prompts), 4)
        backend, encoder = Backend(staging_seconds=[0.0, 0.6, 0.0][rank]), TextEncoder()
        dist.barrier(group=init_gloo_group())
        ready()
        for step in range(1, 9):
            embeddings = encoder.embed(["a cat"]) if step > 1 else torch.zeros(1, 4)
            dist.all_reduce(embeddings)
            if step % 4 == 1:
                backend.save_async({"step": step, "weight": embeddings})
        """,
        ranks=3,
    ),
    # open-mmlab/mmdetection#6495
    diverged(
        "one rank has a loss fewer to log",
        (2,),
        ("log_vars", "losses", "roi_acc"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class Detector(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.neck = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
            def forward(self, img, gt_labels):
                scores = self.neck(img)
                losses = {"loss_cls": scores.square().mean(), "loss_bbox": scores.abs().mean()}
                if gt_labels.any():
                    losses["roi_acc"] = (scores.argmax(1) == gt_labels).float().mean()
                return losses
        def parse_losses(losses):
            log_vars = {name: value.mean() for name, value in losses.items()}
            loss = sum(value for name, value in log_vars.items() if "loss" in name)
            for name, value in log_vars.items():
                value = value.detach() / dist.get_world_size()
                dist.all_reduce(value)
                log_vars[name] = value.item()
            return loss, log_vars
        class Runner:
            def __init__(self, model):
                self.model, self.iter = model, 0
            def train(self, loader):
                for data in loader:
                    loss, self.log_vars = parse_losses(self.model(**data))
                    loss.backward()
                    self.iter += 1
                    dist.barrier()
        labels = torch.ones(40, 6, dtype=torch.long)
        labels[14] = 0  # only background
        loader = [{"img": torch.randn(6, 4), "gt_labels": row} for row in labels[rank::4]]
        runner = Runner(Detector())
        ready()
        runner.train(loader)
        """,
        ranks=4,
    ),
    # areal-project/AReaL#1139
    diverged(
        "a rank without gradients returns before the norm",
        (1,),
        ("grads_for_norm", "requires_grad", "trainable"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        def get_grad_norm(parameters, data_parallel_group, model_parallel_group):
            grads_for_norm = [p.grad for p in parameters if p.grad is not None]
            if not grads_for_norm:
                return 0.0
            total = sum(grad.square().sum() for grad in grads_for_norm)
            dist.all_reduce(total, group=data_parallel_group)
            dist.all_reduce(total, group=model_parallel_group)
            return total.sqrt().item()
        class Engine:
            def __init__(self, lora_layers):
                self.dp_group, _ = dist.new_subgroups_by_enumeration([[0], [1], [2]])
                self.mp_group = dist.new_group()
                self.stage = torch.nn.Linear(4, 4).requires_grad_(rank in lora_layers)
            def train_batch(self, batch):
                self.stage(batch.requires_grad_()).sum().backward()
                norm = get_grad_norm(self.stage.parameters(), self.dp_group, self.mp_group)
                return {"grad_norm": norm}
            def export_stats(self, stats):
                everyone = [None] * dist.get_world_size()
                dist.all_gather_object(everyone, stats)
                return everyone
        engine = Engine(lora_layers=(0, 2))
        ready()
        for step in range(10):
            engine.export_stats(engine.train_batch(torch.randn(2, 4)))
        """,
        ranks=3,
    ),
    # Lightning-AI/torchmetrics#626
    diverged(
        "a metric's list state is shorter on one rank",
        (2,),
        ("detection_scores", "input_dict", "_update_count", "images"),
        """
        import torch, torch.distributed as dist
        import torchmetrics
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class MeanScore(torchmetrics.Metric):
            def __init__(self):
                super().__init__()
                self.add_state("detection_scores", default=[], dist_reduce_fx=None)
            def update(self, preds):
                for item in preds:
                    self.detection_scores.append(item["scores"])
            def compute(self):
                return torch.cat(self.detection_scores).mean()
        class Evaluator:
            def __init__(self):
                self.metric = MeanScore()
            def run(self, images):
                for start in range(0, len(images), 2):
                    self.metric.update([{"scores": image} for image in images[start : start + 2]])
                result = self.metric.compute()
                self.metric.reset()
                return result
        images = list(torch.rand(14, 5))[rank::3]
        evaluator = Evaluator()
        ready()
        for epoch in range(3):
            score = evaluator.run(images)
            dist.all_reduce(score)
        """,
        ranks=3,
    ),
    # pytorch/pytorch#44353
    diverged(
        "a batch is skipped after running out of memory",
        (2,),
        ("OutOfMemoryError", "out of memory"),
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class SyncNorm(torch.nn.Module):
            def forward(self, x):
                means = [torch.empty(4) for _ in range(dist.get_world_size())]
                dist.all_gather(means, x.detach().mean(0))
                return x - torch.stack(means).mean(0)
        class Backbone(torch.nn.Linear):
            def forward(self, x):
                if len(x) > 64:  # stands in for the allocator
                    raise torch.OutOfMemoryError("CUDA out of memory")
                return super().forward(x)
        def train_epoch(model, optimizer, train_loader):
            for i, inputs in enumerate(train_loader):
                try:
                    model(inputs).square().mean().backward()
                    optimizer.step()
                except RuntimeError as error:
                    if "out of memory" not in str(error):
                        raise
                optimizer.zero_grad()
        def validate(model):
            correct = torch.tensor([7.0])
            dist.reduce(correct, dst=0)
            dist.barrier()
        net = torch.nn.Sequential(Backbone(4, 4), SyncNorm())
        model = torch.nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        sizes = [90 if i == 18 else 16 for i in range(40)]
        ready()
        for epoch in range(3):
            train_epoch(model, optimizer, [torch.randn(size, 4) for size in sizes[rank::4]])
            validate(model)
        """,
        ranks=4,
    ),
    # pytorch/torchtitan#4777
    diverged(
        "a batch of text skips the sharded vision encoder",
        (1,),
        ("pixel_values",),
        """
        import torch, torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        class Multimodal(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.tok_embeddings = torch.nn.Embedding(12, 6)
                self.vision_encoder = torch.nn.Linear(6, 6)
                self.output = torch.nn.Linear(6, 12)
            def forward(self, tokens, pixel_values=None):
                hidden = self.tok_embeddings(tokens)
                if pixel_values is not None:
                    hidden = hidden + self.vision_encoder(pixel_values)
                return self.output(hidden)
        def collate(sample):
            inputs = {"tokens": torch.randint(12, (5,))}
            if sample["image"]:
                inputs["pixel_values"] = torch.randn(5, 6)
            return inputs
        def train_step(model, inputs):
            loss = model(**inputs).mean()
            loss.backward()
            dist.all_reduce(loss.detach())
        model, mesh = Multimodal(), init_device_mesh("cpu", (3,))
        fully_shard(model.vision_encoder, mesh=mesh)
        fully_shard(model, mesh=mesh)
        samples = [{"image": None if i == 10 else f"{i}.jpg"} for i in range(30)]
        for step, sample in enumerate(samples[rank::3]):
            if step == 1:
                ready()
            train_step(model, collate(sample))
        """,
        ranks=3,
    ),
    # Lightning-AI/pytorch-lightning#20187
    diverged(
        "lightning saves a checkpoint on one rank's exception",
        (1,),
        ("IndexError",),
        """
        import lightning, torch
        from lightning.pytorch.callbacks import OnExceptionCheckpoint
        from torch.utils.data import DataLoader, TensorDataset
        class Classifier(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(8, 3)
            def on_train_start(self):
                ready()
            def training_step(self, batch):
                features, labels = batch
                return torch.nn.functional.cross_entropy(self.layer(features), labels)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)
        labels = torch.zeros(60, dtype=torch.long)
        labels[25] = 7
        rows = TensorDataset(torch.randn(60, 8), labels)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=3, strategy="ddp", max_epochs=2, logger=False,
            use_distributed_sampler=False, callbacks=[OnExceptionCheckpoint("rescue")],
        )
        shard = range(trainer.global_rank, 60, 3)
        trainer.fit(Classifier(), DataLoader(rows, batch_size=2, sampler=shard))
        """,
        ranks=3,
        launcher=torchrun,
    ),
]
