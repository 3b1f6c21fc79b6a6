"""A packet of AAC that does nothing but move a decoder's generator of noise on."""

_CHANNEL = (
    "01100100"  # The gain.
    "0 00 0 000001 0"  # One long window, with one band and no prediction.
    "1101 00001"  # That band is noise.
    "100000000"  # Its energy.
    "000"  # No pulses, noise shaping or gain control.
)
_END = "111"
# A single channel or a pair of them, each with the tag 0. The pair shares no window.
_ELEMENTS = {1: "000 0000" + _CHANNEL, 2: "001 0000 0" + 2 * _CHANNEL}


def noise_packet(channels: int) -> bytes | None:
    """Return such a packet for mono or stereo, or None for more channels."""
    if channels not in _ELEMENTS:
        return None
    bits = (_ELEMENTS[channels] + _END).replace(" ", "")
    return (int(bits, 2) << -len(bits) % 8).to_bytes(-(-len(bits) // 8))
