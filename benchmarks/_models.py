"""Models with random weights, whose values don't change what a step or a save costs."""

from transformers import LlamaConfig


def _llama(vocabulary, width, inner, layers, heads, key_heads):
    return LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )


SHAPES = {
    "tiny": _llama(512, 32, 64, 2, 4, 2),  # It is for rehearsals.
    "135M": _llama(49152, 576, 1536, 30, 9, 3),  # SmolLM2-135M
    "1B": _llama(128256, 2048, 8192, 16, 32, 8),  # Llama 3.2 1B
}
