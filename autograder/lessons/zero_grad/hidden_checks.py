"""Programs that make this lesson's mistakes. They are near-solutions, and are never handed out."""

from autograder.checking import but
from autograder.lessons.zero_grad import gan_step

gan_step.mistake(
    "discriminator-loss-halved",
    "The discriminator's loss is half of what it should be.",
    "Some GANs average the real and the fake term. This exercise adds them.",
    but({"d_loss.backward()": "(d_loss / 2).backward()"}),
)
