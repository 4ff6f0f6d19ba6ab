"""What all adapter variants share: from the `lora` option and PEFT's files to the blocks that they change."""
