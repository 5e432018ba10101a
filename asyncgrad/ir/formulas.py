"""Constants of the approximations that every backend must compute alike."""

# erfc(x) is exp(-x * x) times this polynomial in t = 1 / (1 + ERFC_SLOPE * x), from t to t**5, within 1.5e-7.
# Abramowitz and Stegun, formula 7.1.26.
ERFC_SLOPE = 0.3275911
ERFC = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)

# MurmurHash3's finaliser: at each step, x = (x ^ (x >> shift)) * factor.
HASH_STEPS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
