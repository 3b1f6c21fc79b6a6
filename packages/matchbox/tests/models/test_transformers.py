"""Hugging Face models as they are, in small random configurations, with no attention mask."""

import copy

import pytest
import torch

import matchbox
from matchbox.testing import assert_matches_loop

hf = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 30,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
}
WAVE = {
    "conv_dim": (8, 8),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
# For each model: its input, and its configuration.
MODELS = {
    "BertForMaskedLM": ("text", SMALL),
    "DistilBertModel": ("text", {**SMALL, "hidden_dim": 24}),
    "GPT2LMHeadModel": ("text", {**SMALL, "bos_token_id": 1, "eos_token_id": 2}),
    "LlamaForCausalLM": ("text", {**SMALL, "num_key_value_heads": 2}),
    "T5EncoderModel": ("text", {**SMALL, "d_kv": 4, "d_ff": 24}),
    "Wav2Vec2Model": ("audio", {**SMALL, **WAVE}),
    "ResNetModel": ("image", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
}
# Some of these models compute in float32 whatever their dtype.
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture
def build(make, device):
    def build(name, **options):
        kind, settings = MODELS[name]
        cls = getattr(hf, name)
        model = cls(cls.config_class(**settings, **options)).to(device, torch.float64).eval()
        inputs = {
            "text": lambda: make((5, 1, 9, 3), high=30),
            "audio": lambda: make((200, 130, 333)),
            "image": lambda: make(3, (32, 17, 50), (40, 23, 20)),
        }
        return model, inputs[kind]().to(device)

    return build


def check(model, function, x):
    function = matchbox.batch(function)
    assert_matches_loop(function, x, parameters=model.parameters(), strict=True, **CLOSE)


@pytest.mark.parametrize("name", MODELS)
def test_matches_the_loop_with_no_fallback(build, name):
    model, x = build(name)
    check(model, lambda x: model(x)[0], x)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "ResNetModel"])
def test_eager_attention_with_its_weights(build, name):
    model, x = build(name, attn_implementation="eager")

    def inspect(x):
        out = model(x, output_attentions=True, output_hidden_states=True)
        return out.attentions, out.hidden_states

    check(model, inspect, x)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "GPT2LMHeadModel", "LlamaForCausalLM"])
def test_the_models_own_loss(build, make, device, name):
    model, _ = build(name)
    check(model, lambda x: model(x, labels=x).loss, make((5, 2, 9), high=30).to(device))


def test_a_cache_of_uneven_length(build):
    model, x = build("LlamaForCausalLM")

    def continued(x):
        first = model(x, use_cache=True)
        return model(first.logits[:, -1:].argmax(-1), past_key_values=first.past_key_values).logits

    check(model, continued, x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(build, reentrant):
    model, x = build("LlamaForCausalLM", use_cache=False)
    run, gradients = matchbox.batch(lambda x: model(x).logits.square().mean()), []
    for batches in (x.examples(), [x]):
        model.train().zero_grad()
        with matchbox.explain(strict=True):
            for each in batches:
                run(each).backward()
        gradients.append([p.grad for p in model.parameters()])
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(*gradients, **CLOSE)


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_with_dropout(build, name):
    model, x = build(name)
    out = matchbox.batch(lambda x: model.train()(x)[0])(x)
    out.square().batch_mean().backward()
    assert [e.shape for e in out.examples()] == [model.eval()(e)[0].shape for e in x.examples()]
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    assert all(g.isfinite().all() for g in gradients)
    assert any(g.any() for g in gradients)


def test_generate_stops_each_example_at_its_own_end_token(build):
    model, x = build("LlamaForCausalLM", initializer_range=0.5)
    options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": list(range(10))}
    generate = matchbox.batch(
        lambda x: model.generate(x, pad_token_id=0, **options)[:, x.size(1) :]
    )
    assert_matches_loop(generate, x, strict=True)
    assert len({tokens.size(1) for tokens in generate(x).examples()}) > 1


ROPES = {
    "dynamic": {"factor": 4.0},
    "longrope": {"short_factor": [1.0] * 2, "long_factor": [4.0] * 2, "factor": 2.0},
}


@pytest.mark.parametrize("kind", ROPES)
def test_rotary_tables_that_follow_the_length(build, make, device, kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, **ROPES[kind]}
    rope |= {"original_max_position_embeddings": 4} if kind == "longrope" else {}
    options = {"rope_parameters": rope, "max_position_embeddings": 4, "initializer_range": 0.5}
    model, _ = build("LlamaForCausalLM", **options)
    unused = copy.deepcopy(model)

    def run(model, x):
        steps = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
        return model(x).logits, model.generate(x, **steps)

    for lengths in (3, 7, 5), (9, 2), (2, 3, 1), (6, 3, 11):
        x = make(lengths, high=30).to(device)
        actual = zip(*(own.examples() for own in matchbox.batch(run)(model, x)), strict=True)
        expected = [run(copy.deepcopy(unused), example) for example in x.examples()]
        torch.testing.assert_close(list(actual), expected, **CLOSE)
    example = x.examples()[0]
    torch.testing.assert_close(run(model, example), run(unused, example))
    assert model.state_dict().keys() == unused.state_dict().keys()


def test_a_cache_that_the_caller_passes_along(build, make, device):
    model, x = build("LlamaForCausalLM")
    chunks = [x, make((2, 2, 1, 3), high=30).to(device), make((1, 1, 1, 1), high=30).to(device)]
    step = matchbox.batch(lambda x, cache: model(x, past_key_values=cache).logits)
    cache, caches = hf.DynamicCache(), [hf.DynamicCache() for _ in range(4)]
    for chunk in chunks:
        expected = list(map(step, chunk.examples(), caches))
        torch.testing.assert_close(step(chunk, cache).examples(), expected, **CLOSE)


EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 4}
LINEAR = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "head_dim": 4}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_key_value_heads": 2}
# One of each kind that benchmarks/zoo.py has found to need something of its own.
UNUSUAL = {
    "MixtralModel": EXPERTS,  # `grouped_mm` and `histc`.
    "FNetModel": {},  # A Fourier transform, and `in`.
    "LongformerModel": {"attention_window": 4},  # `as_strided`.
    "Qwen3_5TextModel": {**LINEAR, "layer_types": ["linear_attention", "full_attention"]},
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_models(make, device, name):
    cls = getattr(hf, name)
    model = cls(cls.config_class(**SMALL, **UNUSUAL[name], initializer_range=0.2))
    model, x = model.to(device).eval(), make((5, 2, 9), high=30).to(device)
    run = matchbox.batch(lambda x: model(x)[0])
    assert_matches_loop(run, x, parameters=model.parameters(), strict=True, rtol=1e-3, atol=1e-4)


def test_rwkv_writes_its_state_in_place(make, device):
    model = hf.RwkvModel(hf.RwkvConfig(**SMALL)).to(device, torch.float64).eval()
    run, x = matchbox.batch(lambda x: model(x).state), make((5, 1, 3), high=30).to(device)
    own = zip(*(state.examples() for state in run(x)), strict=True)
    torch.testing.assert_close(list(own), list(map(run, x.examples())), **CLOSE)
