"""Write parts.csv: simulated parts that fail when hot under load, or when humid and not coated.

The supplier, the shift and the age play no part. Run: python examples/make_parts.py
"""

from pathlib import Path

import numpy as np
import pandas as pd

COUNT = 600

rng = np.random.default_rng(0)
parts = pd.DataFrame(
    {
        "temperature": rng.integers(20, 91, COUNT),
        "load": rng.uniform(1, 10, COUNT).round(1),
        "humidity": rng.integers(20, 91, COUNT),
        "coated": rng.choice(["no", "yes"], COUNT),
        "supplier": rng.choice(["north", "south", "west"], COUNT),
        "night_shift": rng.integers(2, size=COUNT),
        "age": rng.integers(1, 41, COUNT),
    }
)
strained = (parts.temperature > 60) & (parts.load > 5)
corroded = (parts.humidity > 60) & (parts.coated == "no")
chance = np.where(strained | corroded, 0.95, 0.02)
parts["outcome"] = np.where(rng.random(COUNT) < chance, "failed", "passed")
parts.to_csv(Path(__file__).with_name("parts.csv"), index=False, lineterminator="\n")
