"""The sample that some recipes take after training."""

from tinygpt.checkpoints.checkpoint import Checkpoint
from tinygpt.data.tokenizers import Tokenizer
from tinygpt.errors import InputError


def usable_prompt(prompt: str, tokenizer: Tokenizer) -> str:
    """A recipe's prompt cannot know the corpus, so characters outside the vocabulary are left out."""

    def is_known(text: str) -> bool:
        try:
            tokenizer.encode(text)
        except InputError:
            return False
        return True

    return next(text for text in (prompt, "".join(filter(is_known, prompt)), "") if is_known(text))


def sample(checkpoint: Checkpoint) -> str:
    from tinygpt.inference.sampling import sample_text
    from tinygpt.models.build import restore_model

    settings, tokenizer = checkpoint.settings, checkpoint.tokenizer
    model = restore_model(settings.model, tokenizer.vocabulary, settings.context, checkpoint.weights)
    prompt = usable_prompt(settings.generation.prompt, tokenizer)
    return sample_text(model, tokenizer, settings.generation.model_copy(update={"prompt": prompt}))
