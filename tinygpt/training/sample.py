"""The sample that some recipes take after training."""

from tinygpt.checkpoints.checkpoint import Checkpoint
from tinygpt.inference.sampling import usable_prompt


def sample(checkpoint: Checkpoint) -> str:
    from tinygpt.inference.sampling import sample_text
    from tinygpt.models.build import restore_model

    settings, tokenizer = checkpoint.settings, checkpoint.tokenizer
    model = restore_model(settings.model, tokenizer.vocabulary, settings.context, checkpoint.weights)
    prompt = usable_prompt(settings.generation.prompt, tokenizer)
    return sample_text(model, tokenizer, settings.generation.model_copy(update={"prompt": prompt}))
