"""The head as it is trained, against the published formulas applied to the files that it saves."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from surefoot.core.errors import SurefootError
from surefoot.training.data.samples import Sample
from surefoot.training.eagle3 import acceptance, network
from surefoot.training.eagle3.export import export_head
from surefoot.training.eagle3.network import Unrolling
from surefoot.training.eagle3.trainer import Trainer
from surefoot.training.target import Target

TOKENS, HIDDEN = 300, 128
CPU = torch.device("cpu")


def toy_target(hidden=HIDDEN):
    torch.manual_seed(0)
    table = torch.randn(TOKENS, hidden)
    return Target("toy", [], 512, (0, 1, 2), table, table * 8 / hidden)


def toy_sample(target, tokens, prompt_length):
    """The taps name the last two tokens, and the final state names the next one."""
    table = target.embedding
    parts = [tokens, tokens.roll(1), torch.randint(TOKENS, tokens.shape), tokens.roll(-1)]
    states = torch.stack([table[part] for part in parts], dim=1)
    return Sample(tokens, prompt_length, states.bfloat16())


def random_samples(target, count, length=40):
    return [toy_sample(target, torch.randint(TOKENS, (length + i,)), 5) for i in range(count)]


def started(target, samples):
    trainer = Trainer(target, CPU)
    trainer.initialize(samples)
    return trainer


def test_the_targets_scale_and_cap_reach_the_initialization_and_the_loss():
    plain = toy_target()
    samples = random_samples(plain, 8)

    def first_loss(target):
        torch.manual_seed(0)
        trainer = started(target, samples)
        return trainer.step(next(trainer.batches(samples)), 0)

    expected = pytest.approx(first_loss(plain), rel=1e-3)
    assert first_loss(replace(plain, output=plain.output * 8, logit_scale=1 / 8)) == expected
    assert first_loss(replace(plain, logit_cap=1.0)) != expected


def plain_logits(weights, config, embedding, sample, origin, depth):
    """Drafts from one row, token by token."""
    w = {name.split(".")[-2]: tensor for name, tensor in weights.items()}
    heads, size = config["num_attention_heads"], config["head_dim"]

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + config["rms_norm_eps"]).sqrt() * w[name]

    def split(x, name, rotate=True):
        x = (x @ w[name].T).view(len(x), heads, size)
        speeds = config["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        turns = torch.polar(torch.ones(()), torch.arange(len(x))[:, None, None] * speeds * rotate)
        z = torch.complex(x[..., : size // 2], x[..., size // 2 :]) * turns
        return torch.cat([z.real, z.imag], -1)

    states = sample.states[: origin + 1, :3].float().flatten(1) @ w["fc"].T
    for _ in range(depth):
        g = norm(states, "hidden_norm")
        x = torch.cat([norm(embedding[sample.tokens[1 : len(g) + 1]], "input_layernorm"), g], 1)
        scores = torch.einsum("hd,thd->ht", split(x, "q_proj")[-1], split(x, "k_proj")) / size**0.5
        seen = torch.einsum("ht,thd->hd", scores.softmax(-1), split(x, "v_proj", rotate=False))
        a = g[-1] + w["o_proj"] @ seen.flatten()
        y = norm(a, "post_attention_layernorm")
        f = a + w["down_proj"] @ (torch.nn.functional.silu(w["gate_proj"] @ y) * (w["up_proj"] @ y))
        states = torch.cat([states, f[None]])
    return w["lm_head"] @ norm(f, "norm")


@torch.no_grad()
def test_the_saved_head_computes_what_was_trained(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "MAX_VOCABULARY", 200)
    target = toy_target()
    samples = random_samples(target, 12)
    trainer = started(target, samples)
    head = trainer.network
    for weight in head.parameters():
        weight += 0.03 * torch.randn_like(weight)
    export_head(head, target, tmp_path)

    saved, exact = load_file(tmp_path / "model.safetensors"), head.exported()
    assert all(torch.equal(saved[name], exact[name].bfloat16()) for name in exact)
    assert torch.equal(saved["d2t"] + torch.arange(200), head.vocabulary)
    assert torch.equal(saved["t2d"].nonzero()[:, 0], head.vocabulary)

    config = json.loads((tmp_path / "config.json").read_text())["transformer_layer_config"]
    places = [(0, 0), (0, 17), (2, 3), (2, 30)]  # Samples and rows. No row of sample 1 drafts.
    starts = [0, 40, 81]
    origins = torch.tensor([starts[sample] + row for sample, row in places])
    unrolling = Unrolling(head, next(trainer.batches(samples[:3])), origins)
    for depth in (1, 2, 3):
        logits = unrolling.advance() @ head.readout[head.vocabulary].T
        for found, (sample, row) in zip(logits, places, strict=True):
            expected = plain_logits(exact, config, target.embedding, samples[sample], row, depth)
            torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)
        unrolling.keep(torch.arange(1, len(places)))
        places = places[1:]


@pytest.mark.parametrize("hidden", [8, 32, 48, 64])
def test_a_narrow_head_starts_with_weights_that_can_be_rounded(hidden):
    target = toy_target(hidden)
    weights = started(target, random_samples(target, 8)).network.exported()
    assert max(weight.abs().max() for weight in weights.values()) < 1000


def test_weights_that_are_not_finite_do_not_replace_a_saved_head(tmp_path):
    target = toy_target(32)
    head = started(target, random_samples(target, 8)).network
    export_head(head, target, tmp_path)
    saved = (tmp_path / "model.safetensors").read_bytes()
    head.down.data[0, 0] = torch.nan
    with pytest.raises(SurefootError, match="not finite"):
        export_head(head, target, tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == saved


def test_an_untrained_head_copies_from_far_back():
    target = toy_target()
    trainer = started(target, random_samples(target, 60))
    text = torch.randperm(TOKENS)

    repeated = toy_sample(target, torch.cat([text, text[:60]]), TOKENS + 2)
    new = toy_sample(target, text, 240)
    assert trainer.measure([repeated]).first_token > 0.2
    assert trainer.measure([new]).first_token < 0.1


@pytest.mark.slow
def test_training_learns_a_rule_at_every_depth_and_survives_a_restart(monkeypatch):
    for rate in ("LEARNING_RATE", "MLP_LEARNING_RATE"):  # For so few steps.
        monkeypatch.setattr(f"surefoot.training.eagle3.trainer.{rate}", 0.02)
    monkeypatch.setattr(
        "surefoot.training.eagle3.initialization.COPY_LOGIT", 5.0
    )  # These texts rarely repeat.
    target = toy_target()
    successor = torch.randperm(TOKENS)

    def walk(length=24):
        tokens = [torch.randint(TOKENS, ())]
        while len(tokens) < length:
            tokens.append(successor[tokens[-1]])
        return toy_sample(target, torch.stack(tokens), 2)

    trainer, held_out = started(target, [walk() for _ in range(30)]), [walk(80) for _ in range(4)]
    before = trainer.measure(held_out)
    for step in range(40):
        if step == 20:
            state, trainer = trainer.state(), Trainer(target, CPU)
            trainer.restore(state)
        trainer.step(next(trainer.batches(walk() for _ in range(12))), step / 40)
    after = trainer.measure(held_out)

    assert trainer.steps == 40
    assert after.first_token > 0.95
    deepest = max(map(len, acceptance.TREE))
    assert deepest < after.tokens_per_step <= deepest + 1
    assert after.tokens_per_step > before.tokens_per_step + 0.5
