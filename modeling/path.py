"""The path that a model's forward pass takes. The start-up probe chooses it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ForwardPath:
    """Each field is a faster way, which the probe rules out for a model or a device that it would get wrong."""

    packs: bool = True  # segments share a forward pass, through our attention function
    pads: bool = True  # failing that, samples share one as the rows of a padded batch
    chunks_head: bool = True  # the output layer runs on targets only, in chunks
    flash: bool = False  # attention uses the variable-length flash kernel
    mixed_matmul: bool = False  # bf16 matmuls can add straight into an fp32 tensor
    fits_flash: bool = True  # every layer can use that kernel, where a soft cap or sinks rule it out for some

    def describe_attention(self) -> str:
        if not self.packs:
            return "the model's own, without packing"
        kind = "variable-length flash attention" if self.flash and self.fits_flash else "per-segment attention"
        return f"{kind}, checked against the model's own"
