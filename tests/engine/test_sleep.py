import tempfile

import psutil
import pytest

from logitd.engine.backends.reference import ReferenceBackend
from logitd.engine.models.peft import tensors_of
from logitd.engine.scores import ScoreSpec
from logitd.engine.startup import tuned_backend
from logitd.errors import UnavailableError
from tests.support.adapters import peft_model
from tests.support.comparison import V
from tests.support.engine import Driver
from tests.support.families import tiny_family
from tests.support.models import tiny_model
from tests.support.parallel import follow_in_threads

SMALL = {"max_model_len": 256, "kv_cache_tokens": 1024}
REQUEST = {"prompt": list(range(5, 40)), "max_tokens": 8, "seed": 1, "scores": ScoreSpec(k=2)}
REQUEST |= {"prompt_scores": ScoreSpec()}


def bits(driver, *adapters):
    return [outcome.bits for outcome in driver.run_all(*(REQUEST | {"adapter": name} for name in (None, *adapters)))]


@pytest.mark.parametrize(
    ("family", "factory", "settings"),
    [
        ("llama-biases-tied", tuned_backend, {"dtype": "bfloat16"}),
        ("llama", ReferenceBackend, {}),  # It frees and moves its tensors, as a card does.
        ("gemma3_text", tuned_backend, {"dtype": "bfloat16", "quantization": "int8"}),
        ("qwen3_5_text", tuned_backend, {"speculative_model": "draft"}),
        ("llama", tuned_backend, {"dtype": "bfloat16", "tensor_parallel_size": 2}),
    ],
)
def test_waking_gives_the_same_bits_of_updated_weights_and_adapters(family, factory, settings, monkeypatch):
    follow_in_threads(monkeypatch)
    if "speculative_model" in settings:
        settings = {"speculative_model": str(tiny_model(vocab_size=V))}
    trained = tiny_family(family, seed=1)
    adapter = tensors_of(peft_model(trained))
    with Driver(trained, factory, **SMALL | settings | {"tensor_parallel_size": 1}) as plain:
        plain.engine.load_adapter("a", adapter).result()
        wanted = bits(plain, "a")
    with Driver(tiny_family(family), factory, **SMALL | settings) as driver:
        engine = driver.engine
        engine.update_weights(trained).result()
        engine.load_adapter("a", adapter).result()
        assert bits(driver, "a") == wanted
        for _ in range(2):
            engine.sleep(1).result()
        assert driver.run(**REQUEST).cause.code == "asleep"
        engine.wake_up().result()
        assert bits(driver, "a") == wanted

        for level in (1, 2, 1):
            engine.sleep(level).result()
        engine.wake_up().result()
        assert driver.run(**REQUEST).cause.code == "no_weights" and not engine.adapters
        engine.sleep(1).result()
        engine.update_weights(trained).result()
        engine.load_adapter("a", adapter).result()
        engine.wake_up().result()
        assert bits(driver, "a") == wanted


def test_a_paused_request_outlasts_sleep():
    with Driver(tiny_model(vocab_size=V), **SMALL) as driver:
        long = REQUEST | {"max_tokens": 200}
        wanted, [kept] = driver.run(**long), driver.submit(long)
        for call in (lambda: driver.engine.pause("keep"), driver.engine.sleep):
            call().result()
        [held] = driver.submit(long)
        for call in (driver.engine.wake_up, driver.engine.resume):
            call().result()
        assert [outcome.bits for outcome in driver.wait([kept, held])] == [wanted.bits] * 2


def test_without_room_for_the_weights_the_model_stays_awake(monkeypatch):
    with Driver(tiny_model(vocab_size=V), **SMALL) as driver:
        wanted = bits(driver)
        monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
        with pytest.raises(UnavailableError, match="stays awake"):
            driver.engine.sleep(1).result()
        assert bits(driver) == wanted


def test_a_wake_that_finds_too_little_memory_holds_none_and_can_be_repeated(monkeypatch):
    with Driver(tiny_model(vocab_size=V), **SMALL) as driver:
        wanted, runner = bits(driver), driver.engine._runner
        driver.engine.sleep(1).result()
        empty = runner.backend.empty

        def nearly_full(*shape, **options):
            if shape == (SMALL["kv_cache_tokens"] + 1, runner.model.hidden_size):  # The keys and values did fit.
                raise MemoryError
            return empty(*shape, **options)

        with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="too little free memory"):
            patch.setattr(runner.backend, "empty", nearly_full)
            driver.engine.wake_up().result()
        assert sum(cache.nbytes for cache in runner._caches) <= runner.slot_bytes
        driver.engine.wake_up().result()
        assert bits(driver) == wanted


def test_sleep_gives_the_memory_back():
    shape = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 4, "num_key_value_heads": 4}
    model = tiny_model(vocab_size=V, **shape)
    with Driver(model, kv_cache_tokens=2048, max_model_len=256, max_num_batched_tokens=64) as driver:
        driver.run_all(*({"prompt": [first] * 250} for first in range(8)))
        runner, awake = driver.engine._runner, psutil.Process().memory_info().rss
        held = 4 * driver.engine.weight_count + 2000 * runner.slot_bytes
        driver.engine.sleep(1).result()
        assert awake - psutil.Process().memory_info().rss > 0.9 * held
