import subprocess
import sys
import textwrap
from pathlib import Path

# The script does not name segalloc, and its child gets it from the launcher.
SCRIPT = """
    import torch

    def receive(inbox, outbox):
        assert torch.cuda.get_allocator_backend() == "segalloc"
        while (x := inbox.get()) is not None:
            seen = x.min().item(), x.max().item(), x.numel()
            x.add_(1)
            torch.cuda.synchronize()
            del x
            outbox.put(seen)

    def spanning():
        for n in range(1, 30):
            x = torch.ones(n * 30 << 20, dtype=torch.uint8, device="cuda")
            in_pages = sum(s["allocated_size"] for s in torch.cuda.memory_snapshot() if s["is_expandable"])
            if n > 9 and in_pages >= x.numel():
                return x
            del x

    if __name__ == "__main__":
        context = torch.multiprocessing.get_context("spawn")
        inbox, outbox = context.Queue(), context.Queue()
        child = context.Process(target=receive, args=(inbox, outbox), daemon=True)
        child.start()
        neighbour = torch.zeros(100, device="cuda")
        for make in (lambda: torch.ones(1000, dtype=torch.uint8, device="cuda")[10:], spanning, spanning):
            x = make()
            inbox.put(x)
            assert outbox.get(timeout=60) == (1, 1, x.numel())
            assert (x == 2).all() and not neighbour.any()
            del x
        inbox.put(torch.ones(8 << 30, dtype=torch.uint8, device="cuda"))
        assert outbox.get(timeout=60) == (1, 1, 8 << 30)
        del neighbour
        held = torch.cuda.mem_get_info()[0]
        torch.cuda.empty_cache()
        print(torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0] - held >= 7 << 30)
        inbox.put(None)
        child.join()
"""


def test_a_tensor_is_right_in_another_process_and_its_memory_comes_back(tmp_path: Path) -> None:
    (tmp_path / "send.py").write_text(textwrap.dedent(SCRIPT))
    command = [sys.executable, "-m", "segalloc_torch", tmp_path / "send.py"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert ran.stdout.split() == ["0", "True"], ran.stderr
