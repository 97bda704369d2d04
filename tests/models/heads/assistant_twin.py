"""A tiny assistant for a tiny Gemma 4, which transformers computes and saves."""

import functools

import torch
from transformers import AutoConfig, Gemma4AssistantConfig, Gemma4AssistantForCausalLM

from tests import tiny

_SHARED_KEYS = ("vocab_size", "sliding_window", "attention_k_eq_v", "rope_parameters")


class Assistant:
    """An E model's has clusters of tokens, as the published ones do."""

    def __init__(self, target, steps):
        self.target = tiny.in_transformers(target).requires_grad_(False)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.model = Gemma4AssistantForCausalLM(_config(self.target.config))
            for name, tensor in self.model.state_dict().items():
                if name.endswith("token_ordering"):
                    tensor.copy_(torch.randperm(len(tensor)))
                elif tensor.ndim == 1:
                    tensor.normal_(1, 0.2).mul_(0.3 if "q_norm" in name or "post_" in name else 1)
                else:
                    tensor.normal_(0, tensor.shape[-1] ** -0.5)
            self._train(steps)
        self.model.requires_grad_(False)
        self.folder = tiny.scratch_folder() / "tiny-assistant"
        self.model.save_pretrained(self.folder)

    def draft(self, tokens, path):
        """The logits after a sequence's tokens and a drafted path."""
        known = self._run(torch.tensor([tokens[:-1]]))
        state = known.hidden_states[-1][:, -1:]
        for token in (tokens[-1], *path):
            result = self._step(known, len(tokens) - 1, torch.tensor([[token]]), state)
            state = result.last_hidden_state
        logits = result.logits[0, 0]
        if self.model.config.use_ordered_embeddings:  # Other clusters get a logit below the least.
            logits[logits == logits.min()] = -1e30
        return logits

    def _run(self, tokens):
        wanted = {"output_hidden_states": True, "return_shared_kv_states": True}
        return self.target(tokens, use_cache=False, **wanted)

    def _step(self, known, computed, tokens, states):
        """It lies at the last computed position, and sees what the target's next row would."""
        first = {"sliding_attention": max(computed + 1 - self.target.config.sliding_window, 0)}
        return self.model(
            inputs_embeds=torch.cat([self.target.get_input_embeddings()(tokens), states], -1),
            position_ids=torch.tensor([[computed - 1]]),
            shared_kv_states={
                kind: tuple(each[:, :, first.get(kind, 0) : computed] for each in pair)
                for kind, pair in known.shared_kv_states.items()
            },
        )

    def _train(self, steps):
        """On all logits, since the choice of clusters has no gradient."""
        config, tokens = self.model.config, torch.randint(tiny.VOCAB_SIZE, (96, steps + 1))
        known, clustered = self._run(tokens), config.use_ordered_embeddings
        optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01, betas=(0.8, 0.95))
        config.use_ordered_embeddings = False
        for at in range(1, steps + 1):
            state = known.hidden_states[-1][:, at - 1, None]
            logits = self._step(known, at, tokens[:, at, None], state).logits[:, 0]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, known.logits[:, at].softmax(-1)).backward()
            optimizer.step()
        config.use_ordered_embeddings = clustered


@functools.cache
def shared(target, steps=30):
    """Once per process. Do not change the files."""
    return Assistant(target, steps)


def _config(target):
    sliding, full = target.per_layer_config[0], target.per_layer_config[1]
    text = AutoConfig.for_model(
        "gemma4_text",
        **{key: getattr(target, key) for key in _SHARED_KEYS},
        **{"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 6},
        **{"head_dim": sliding.head_dim, "num_key_value_heads": sliding.num_key_value_heads},
        **{"global_head_dim": full.head_dim, "num_global_key_value_heads": 1},
        **{"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
        num_hidden_layers=3,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
    )
    return Gemma4AssistantConfig(
        text_config=text,
        backbone_hidden_size=target.hidden_size,
        use_ordered_embeddings=bool(target.hidden_size_per_layer_input),
        num_centroids=20,
        centroid_intermediate_top_k=15,
    )
