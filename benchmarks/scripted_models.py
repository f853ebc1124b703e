"""Models whose text is a function of the position, so that random or absent weights still accept drafts."""

import torch

VOCABULARY = 64  # ids that a script uses
MISSES_IN_1009 = 250  # the drafter gets about a quarter of the positions wrong


def script(model, *, is_drafter, is_free):
    """Replace `model.forward`. Unless it `is_free`, the real pass still runs, and a graph can hold it all."""
    forward, device = model.forward, model.backend.device
    places = torch.arange(model.shape.max_length + 1)
    places += is_drafter * (places * 2654435761 % 1009 < MISSES_IN_1009)
    table = torch.randn(model.shape.max_length + 2, VOCABULARY, generator=torch.Generator().manual_seed(0))
    table = (8 * table[places]).to(device)

    def scripted(tokens, batch, cache, rows):
        scores = table[batch.positions[rows]]
        if is_free:
            return scores
        logits = forward(tokens, batch, cache, rows)
        logits[:, :VOCABULARY] = scores
        return logits

    model.forward = scripted
