import gc
import threading

import torch

from logitd.engine.backends.cpu.resources import cores, free_memory
from tests.support.engine import Driver
from tests.support.models import tiny_model


def test_a_container_s_limits_count(tmp_path):
    assert cores(tmp_path) == torch.get_num_threads()
    assert free_memory(tmp_path) > 0
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert cores(tmp_path) == 1
    assert free_memory(tmp_path) < 0


def test_an_engine_leaves_no_threads_and_keeps_torch_s_thread_count():
    before, seen = set(threading.enumerate()), []
    with Driver(tiny_model(vocab_size=500), device="cpu") as driver:
        driver.run(prompt=[1] * 50, max_tokens=2)
        later = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
        later.start()
        later.join()
    gc.collect()
    assert seen == [torch.get_num_threads()]
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("logitd")]
