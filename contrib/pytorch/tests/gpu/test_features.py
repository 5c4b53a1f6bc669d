import copy

import pytest
import torch
from programs import output_of, start


def test_cudnn_benchmark() -> None:
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 3), torch.nn.Conv2d(64, 64, 5))
    x = torch.randn(8, 3, 48, 48)
    on_gpu = copy.deepcopy(model).cuda()
    model(x).square().mean().backward()
    before = torch.cuda.memory_stats()["num_sync_all_streams"]
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        on_gpu(x.cuda()).square().mean().backward()
    assert torch.cuda.memory_stats()["num_sync_all_streams"] > before, "the benchmark empties the cache"
    torch.testing.assert_close(on_gpu[0].weight.grad.cpu(), model[0].weight.grad, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("mode", "trees"), [("default", True), ("reduce-overhead", False), ("reduce-overhead", True)])
def test_compile(mode: str, trees: bool) -> None:
    """The graph break makes a tree, and the branch after it has the tree go back to a checkpoint."""
    program = f"""
        segalloc_torch.install()
        import torch._inductor.config
        from torch._inductor import cudagraph_trees
        torch._inductor.config.triton.cudagraph_trees = {trees}
        layers = torch.nn.Sequential(torch.nn.Linear(256, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 256)).cuda()

        def model(x, branch):
            y = layers(x)
            torch._dynamo.graph_break()
            return y.sin() if branch else y.cos() * 2

        compiled = torch.compile(model, mode="{mode}", dynamic={trees})
        for step in range(36):
            x, branch = torch.randn([64, 4000, 300][step % 3], 256, device="cuda"), step % 12 < 6
            torch.compiler.cudagraph_mark_step_begin()
            got, want = (
                [y.detach().clone(), torch.autograd.grad(y.sum(), layers[0].weight)[0].clone()]
                for y in (m(x, branch) for m in (compiled, model))
            )
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
            torch.cuda.empty_cache()
        manager = cudagraph_trees.get_manager(0, create_if_none_exists=False)
        print(bool(manager and manager.debug_checkpointing_counter))
    """
    assert output_of(start(program, TORCHINDUCTOR_COMPILE_THREADS="1")) == str(mode != "default" and trees)


def test_a_mem_pool_keeps_its_memory_until_it_goes() -> None:
    before, pool = torch.cuda.memory_reserved(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        inside = torch.ones(8 << 20, device="cuda")
    outside = torch.ones(8 << 20, device="cuda")
    assert [segment["address"] for segment in pool.snapshot()] == [inside.data_ptr()]
    del inside, outside
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before + (32 << 20)
    del pool
    assert torch.cuda.memory_reserved() == before
