import gc
import sys
import threading
import time

import psutil
import pytest
import torch

from logitd.engine.backends.cpu.resources import cores, free_memory
from tests.support.engine import Driver
from tests.support.models import tiny_model
from tests.support.server import wait_until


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


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands pages over in advance")
def test_an_idle_engine_takes_the_memory_of_its_next_slots_and_no_more():
    def resident():
        return psutil.Process().memory_info().rss

    model = tiny_model(vocab_size=500, head_dim=256, num_key_value_heads=4)
    with Driver(model, device="cpu", kv_cache_tokens=60_000) as driver:
        wanted = driver.run(prompt=[1] * 50, max_tokens=2, seed=0).bits
        driver.engine.sleep().result()
        asleep, ready = resident(), 8192 * driver.engine._runner.slot_bytes
        driver.engine.wake_up().result()
        wait_until(lambda: resident() - asleep > 0.9 * ready)
        time.sleep(0.3)
        assert resident() - asleep < 1.5 * ready
        assert driver.run(prompt=[1] * 50, max_tokens=2, seed=0).bits == wanted
