"""What the loop would know of each value and packing loses: its maker, aliases and strides."""
