"""Cases of Fourier transforms."""

import torch
from torch import fft

INPUTS = {
    "wave": lambda make, t, s: make(tuple(3 * n + 8 for n in t)),
    "grid": lambda make, t, s: make(t, 3, 4),
    "window": lambda make, t, s: torch.rand(6).double(),
}


# fmt: off
ANY_LENGTH = [
    lambda m: fft.fftshift(m), lambda x: fft.ifftshift(x, 1),
]

NOT_EMPTY = [
    lambda x: (fft.fft(x), fft.ifft(x, 6), fft.rfft(x, norm="ortho")),
    lambda x: (fft.irfft(x), fft.hfft(x, 3), fft.ihfft(x)),
    lambda x: (fft.fft(x, dim=1), fft.rfft(x, dim=1), fft.ihfft(x, dim=1)),
    lambda x: (fft.rfft(x, 4, 1), fft.irfft(x, 5, 1)), lambda m: fft.fft(m, dim=1),
    lambda x, t: fft.irfft(fft.rfft(x, 2 * t + 1, 1), 2 * t + 1, 1), lambda v, t: fft.fft(v, t),
    lambda wave: (fft.irfft(wave), fft.hfft(wave)), lambda x: fft.fftn(x, dim=(1, 2)).real,
    lambda grid: (fft.fft2(grid), fft.ifft2(grid, (2, 5)), fft.rfft2(grid, dim=(2, 1))),
    lambda grid: (fft.irfft2(grid), fft.hfft2(grid), fft.ihfft2(grid)),
    lambda grid: (fft.ifftn(grid), fft.rfftn(grid, (-1, 2)), fft.irfftn(grid, dim=(1, 3))),
    lambda grid: (fft.hfftn(grid), fft.ihfftn(grid)),
    lambda wave, window: torch.stft(wave, 8, 3, 6, window, return_complex=True),
    lambda wave, window: wave[0].stft(6, window=window, pad_mode="constant", return_complex=True),
    lambda wave, window: torch.stft(
        wave, 6, 2, 6, window, center=False, normalized=True, onesided=False, return_complex=True
    ),
]

NO_RULE = [
    lambda m: fft.fft2(m),
]
