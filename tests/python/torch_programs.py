"""Whole programs give the same results on gpuarena as on PyTorch's allocator. See on_gpu.py."""

import hashlib
import tempfile

import torch
import transformers
from support import MIB
from torch import nn


def digest(*tensors):
    data = [tensor.detach().float().cpu().numpy().tobytes() for tensor in tensors]
    return hashlib.sha256(b"".join(data)).hexdigest()


def begin(ours):
    assert torch.cuda.get_allocator_backend() == ("gpuarena" if ours else "native")
    torch.manual_seed(0)


def perceptron():
    return nn.Sequential(nn.Linear(256, 1024), nn.LayerNorm(1024), nn.GELU(), nn.Linear(1024, 256)).cuda()


def train(model, steps, batch_size=lambda step: 512):
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for step in range(steps):
        batch = torch.randn(batch_size(step), 256, device="cuda")
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0], losses
    return losses


def case_reduce_overhead(ours):
    """A break in the graph and two batch sizes make the tree of graphs branch, which restores checkpoints."""
    begin(ours)
    first, second = nn.Linear(256, 256).cuda(), nn.Linear(256, 256).cuda()

    def forward(batch):
        hidden = first(batch).relu()
        torch._dynamo.graph_break()
        return second(hidden) if branch[0] else second(hidden) * 0.5

    branch, compiled = [True], torch.compile(forward, mode="reduce-overhead", dynamic=False)
    optimizer, losses = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1), []
    for step in range(16):
        torch.compiler.cudagraph_mark_step_begin()
        branch[0], batch = step % 8 < 4, torch.randn(512, 256, device="cuda")
        loss = nn.functional.mse_loss(compiled(batch), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    manager = torch._inductor.cudagraph_trees.get_container(0).tree_manager
    assert manager.debug_checkpointing_counter > 0
    return {"losses": losses, "graphs": manager.new_graph_id().id}


def case_generation_with_a_device_map(ours):
    begin(ours)
    config = transformers.LlamaConfig(
        vocab_size=2000, hidden_size=512, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=8
    )
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        model = transformers.LlamaForCausalLM.from_pretrained(folder, device_map="auto", dtype=torch.bfloat16)
    assert model.device.type == "cuda"
    prompts = torch.randint(2000, (4, 50), device="cuda")
    return {"tokens": model.generate(prompts, min_new_tokens=40, max_new_tokens=40, do_sample=False).tolist()}


def case_fsdp(ours):
    from torch.distributed import fsdp

    begin(ours)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = nn.Sequential(*(perceptron() for _ in range(3)))
    for module in *model, model:
        fsdp.fully_shard(module, reshard_after_forward=True)
    losses = train(model, 40, lambda step: 512 + step * 997 % 2048)
    torch.distributed.destroy_process_group()
    return {"losses": losses}


def case_cudnn_benchmark_with_mixed_precision(ours):
    """The benchmark's choice depends on timing. Small integers make every algorithm's result exact."""
    begin(ours)
    torch.backends.cudnn.benchmark = True
    layers = [nn.Conv2d(16, 16, 3, padding=1, bias=False) for _ in range(2)]
    model = nn.Sequential(layers[0], nn.Hardtanh(-2, 2), layers[1]).cuda().to(memory_format=torch.channels_last)
    scaler, outputs = torch.amp.GradScaler(init_scale=1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for step in range(24):
        with torch.no_grad():
            for weight in model.parameters():
                weight.copy_(torch.randint_like(weight, -1, 2) if step == 0 else weight.clamp(-1, 1))
        images = torch.randint(-1, 2, (2 + step % 3, 16, 8, 8), device="cuda").float()
        with torch.autocast("cuda", torch.float16):
            output = model(images)
        scaler.scale((output.float() * torch.randint_like(images, -1, 2)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        outputs.append(output)
    assert not torch.equal(outputs[0], outputs[3]) and scaler.get_scale() == 1
    return {"outputs": digest(*outputs, *model.parameters())}


def case_graphs_that_share_a_pool(ours):
    begin(ours)
    model, pool, graphs = perceptron(), torch.cuda.graph_pool_handle(), []
    batch, result = torch.randn(16384, 256, device="cuda"), torch.zeros(16384, 256, device="cuda")
    with torch.no_grad():
        model(batch)
        for rows in range(16384, 0, -512):
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1], pool=pool):
                result[:rows] += model(batch[:rows])
    reserved = torch.cuda.memory_reserved()
    later = [torch.full((MIB,), 7.0, device="cuda") for _ in range(32)]
    for graph in graphs * 3:
        graph.replay()
    assert all((tensor == 7).all() for tensor in later)
    del graph, graphs, later
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved / 2
    return {"result": digest(result), "reserved_mib": reserved // MIB}


def case_a_training_step_as_a_graph(ours):
    begin(ours)
    model = perceptron()
    graphed = torch.cuda.make_graphed_callables(model, (torch.randn(512, 256, device="cuda"),))
    return {"losses": train(graphed, 30)}


def case_mem_pool(ours):
    begin(ours)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        inside = torch.randn(8 * MIB, device="cuda")
        address = (inside * 2).data_ptr()
        assert (inside * 3).data_ptr() == address
    outside = inside + 1
    segments = [(segment["address"], segment["total_size"]) for segment in pool.snapshot()]
    owns = [any(0 <= each.data_ptr() - start < size for start, size in segments) for each in (inside, outside)]
    assert owns == [True, False]
    result = {"sizes": [size for _, size in segments], "allocated": torch.cuda.memory_allocated()}
    del inside, pool
    return result | {"outside": digest(outside), "allocated_after": torch.cuda.memory_allocated()}


def double_in_place(tensors, answers):
    """The receiver has not called `install`, and has a tensor already."""
    two = torch.tensor(2, device="cuda")
    for _ in range(20):
        tensor = tensors.get(timeout=60)
        tensor *= two
        answers.put(tensor.sum().item())
        del tensor
    assert torch.cuda.get_allocator_backend() == "native"


def case_tensors_sent_to_another_process(ours):
    begin(ours)
    context, pool, sums = torch.multiprocessing.get_context("spawn"), torch.cuda.MemPool(), []
    tensors, answers = context.Queue(), context.Queue()
    receiver = context.Process(target=double_in_place, args=(tensors, answers), daemon=True)
    receiver.start()
    for step in range(20):
        with torch.cuda.use_mem_pool(pool) if step % 4 == 3 else torch.no_grad():
            tensor = torch.randint(99, (100 + step % 3 * 3 * MIB,), device="cuda")[7:]
        before = tensor.sum().item()
        tensors.put(tensor)
        sums.append(answers.get(timeout=60))
        assert sums[-1] == tensor.sum().item() == 2 * before
    receiver.join(30)
    del tensor
    torch.cuda.ipc_collect()
    return {"sums": sums, "status": receiver.exitcode, "allocated": torch.cuda.memory_allocated()}


def case_training_goes_on_after_running_out(ours):
    begin(ours)
    torch.cuda.set_per_process_memory_fraction(1024 * MIB / torch.cuda.get_device_properties(0).total_memory)
    model, refusals = perceptron(), 0
    for _ in range(10):
        try:
            model(torch.zeros(150_000, 256, device="cuda"))
        except torch.OutOfMemoryError as error:
            assert str(error).startswith("CUDA out of memory. Tried to allocate")
            assert ("gpuarena: out of GPU memory" in str(error)) == ours, error
            refusals += 1
        losses = train(model, 8)
    return {"losses": losses, "refusals": refusals, "counted": torch.cuda.memory_stats()["num_ooms"]}
