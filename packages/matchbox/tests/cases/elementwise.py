"""Cases for `test_rules.py`: elementwise."""

ANY_LENGTH = """
x + y; x - v; v * x; 2 / (x.abs() + 1); 1 - x; x ** 2; 2 ** x; -x; x % 2; ids // 2; x + w[0]; x > y
(x > 0) & (y < 0); ~(x > 0); ids + 1; ids / 2; ids * 0.5; x + ids[..., None]
x.detach().float() + x.detach().sum(); ids * x.sum(); x * t; t * x; ids + t; ids / (t + 1); w * t
x + 0.5 * t; x[:, :, None] * z[:, None]; m + x[..., :1]; m * z[:, None, :, 0]
torch.add(x, y, alpha=2); torch.where(x > 0, x, y); torch.where(x > 0, x, 0.0); x.where(v > 0, y)
torch.where(x > 0, 1, 2); x.masked_fill(y > 0, -1.0); x.clamp(min=0); x.clamp(-v.abs(), v.abs())
torch.max(x, y); x.to(torch.float32); ids.to(x); ids.type_as(x); x.detach(); x.clone()
torch.zeros_like(x); x.numel(); x.shape; ids[0].float() + w[0, :1]; F.gelu(x)
"""

READS_VALUES = """
v[0, 0].item()
"""

NOT_EMPTY = """
x / t
"""

NO_RULE = """
x.tolist(); x.half() * t; x.detach().numpy(); x.float().half() * x.sum()
"""
