"""`generate` of small random Hugging Face models, on uneven prompts with uneven endings."""

import pickle

import pytest
import torch

import matchbox
from matchbox.testing import assert_matches_loop

hf = pytest.importorskip("transformers")

SMALL = {"vocab_size": 12, "hidden_size": 16, "num_attention_heads": 4, "pad_token_id": 0}
STRATEGIES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 1, "top_p": 0.9, "temperature": 0.7},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
}


def llama(device, layers=2):
    sizes = {"num_hidden_layers": layers, "num_key_value_heads": 2, "intermediate_size": 16}
    config = hf.LlamaConfig(**SMALL, **sizes, initializer_range=0.5, eos_token_id=[2, 3])
    return hf.LlamaForCausalLM(config).to(device, torch.float64).eval()


@pytest.fixture
def prompts(make, device):
    return make((3, 7, 5, 9, 2), high=12).to(device)


def check(model, prompts, **options):
    generate = matchbox.batch(model).generate
    with matchbox.explain(strict=True):
        actual = generate(prompts, max_new_tokens=6, **options).examples()
    expected = [generate(x, max_new_tokens=6, **options) for x in prompts.examples()]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_decorated_model_generates_as_for_each_prompt(prompts, device, strategy):
    check(llama(device), prompts, **STRATEGIES[strategy])


def test_an_assistant_model(prompts, device):
    check(llama(device), prompts, assistant_model=llama(device, layers=1))


def test_an_assistant_whose_threshold_adapts(prompts, device):
    pytest.importorskip("sklearn")  # With it, transformers fits a threshold for each prompt.
    model, assistant = llama(device, layers=1), llama(device, layers=1)
    assistant.load_state_dict(model.state_dict())
    assistant.lm_head.weight.data[4:8] *= -1  # So that some drafts are right, and some wrong.
    options = {"max_new_tokens": 14, "eos_token_id": [], "assistant_model": assistant}
    generate, prompts = matchbox.batch(model).generate, prompts.examples()[:2]
    actual = generate(matchbox.MaskedBatch.fromlist(prompts), **options).examples()
    torch.testing.assert_close(actual, [generate(x, **options) for x in prompts])


def test_an_encoder_and_a_decoder(prompts, device):
    sizes = {"d_kv": 4, "d_ff": 16, "num_layers": 2, "initializer_factor": 3.0}
    config = hf.T5Config(**SMALL, **sizes, decoder_start_token_id=0, eos_token_id=[1, 2, 3])
    check(hf.T5ForConditionalGeneration(config).to(device, torch.float64).eval(), prompts)


def test_each_example_draws_its_own_tokens(device):
    same = matchbox.MaskedBatch.fromlist([torch.tensor([[4, 5]], device=device)] * 8)
    options = {"do_sample": True, "temperature": 5.0, "min_new_tokens": 4, "max_new_tokens": 4}
    drawn = matchbox.batch(llama(device)).generate(same, **options).examples()
    assert len({tuple(x[0].tolist()) for x in drawn}) > 4


def test_the_returned_cache_is_each_examples_own(prompts, device):
    model = llama(device)

    @matchbox.batch
    def generate(x):
        out = model.generate(x, max_new_tokens=6, return_dict_in_generate=True)
        (cache,) = [value for value in out.values() if isinstance(value, hf.Cache)]
        return out.sequences, cache.layers[1].keys, cache.layers[0].values

    with torch.inference_mode():
        assert_matches_loop(generate, prompts, strict=True, rtol=1e-4, atol=1e-5)


def test_a_saved_model_still_generates_for_a_batch(prompts, device):
    model = pickle.loads(pickle.dumps(matchbox.batch(llama(device))))
    assert model.generate(prompts, max_new_tokens=1).batch_size == 5
