"""Many LoRA adapters over one frozen base model."""
