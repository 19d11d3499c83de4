"""When `engine = "auto"` prefers the GPT kernel to PyTorch on a CPU.

It is a rule on the processor and the shape, never a timing, so that the same settings give the same run id every time.
"""

from tinygpt.engines.fused.gpt.grouping import Grouping
from tinygpt.settings.run import Settings
from tinygpt.system.hardware import ProcessorFacts

WIDE = 256
"""From this width on, a step is mostly large matrix products, which PyTorch's libraries also do near the peak."""
WIDE_FOR_AMD_BFLOAT16 = 384
WIDEST = 1024
"""Beyond this, the kernel's blocks outgrow the cache, and PyTorch is as quick or quicker."""
LONGEST_CONTEXT = 2048
MOST_SCORES = 2**27
"""A bound on layers × heads × context². The kernel keeps all attention weights of a window, 256 MiB at this bound,
where PyTorch's memory grows only linearly with the context."""


def gpt_kernel_is_quicker(settings: Settings, processor: ProcessorFacts) -> bool:
    width, batch_size = settings.model.width, settings.training.batch_size
    if settings.context > LONGEST_CONTEXT or width > WIDEST:
        return False
    if settings.model.layers * settings.model.heads * settings.context**2 > MOST_SCORES:
        return False
    if processor.is_x86 and not processor.has_avx2:  # each multiply-add would be a call to the C library
        return False
    if width < WIDE:
        return True
    if not processor.is_x86:  # the kernel's tiles are sized for x86's registers
        return False
    if settings.precision == "auto" and processor.bfloat16_pays:
        return not processor.has_amx and width < WIDE_FOR_AMD_BFLOAT16
    # A batch of very few tokens leaves most of the kernel's lanes empty.
    grouping = Grouping(settings.context, batch_size, 12 * settings.model.layers * width**2)
    return -(-batch_size // grouping.windows) * grouping.tokens <= 1.25 * batch_size * settings.context
