"""What the scripts of all stacks share: their sizes and their data. Only `by_hand` knows of the testbed."""

import torch

VOCABULARY, LENGTH, WIDTH, BATCH = 50, 8, 32, 2
ACCUMULATE = 2
STEPS = 12
SAVED_STEP = 6
"""Each script saves a checkpoint after this step, and later resumes from it."""
NORM = 0.05
"""It is low enough to clip in every step."""


def tokens(steps=STEPS):
    """Enough sequences for two ranks."""
    size = (2 * steps * ACCUMULATE * BATCH, LENGTH)
    return torch.randint(VOCABULARY, size, generator=torch.Generator().manual_seed(1))


def values(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def tiny_llama(seed):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes))
