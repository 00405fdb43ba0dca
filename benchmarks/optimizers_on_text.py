"""Held-out loss at equal tokens for each optimizer and for DiLoCo, and what two replicas would send each other.

    python benchmarks/optimizers_on_text.py TOKENS.bin --plot docs/optimizers.svg

TOKENS.bin holds uint16 ids, as Megatron's .bin files do. Each optimizer gets the best of three learning rates.
"""

import argparse
from pathlib import Path

import numpy as np
from text_runs import LENGTH, MODEL, ROWS, held_out_losses

from maxtext.configs.pyconfig import initialize
from maxtext.specs.counts import parameters
from maxtext.specs.model import model_spec

RATES, PERIOD = (0.005, 0.015, 0.045), 20
OPTIMIZERS = {
    "AdamW": "opt_type=adamw",
    "Schedule-free": "opt_type=schedule_free_adamw",
    "Muon": "opt_type=muon muon_consistent_rms=0.2 muon_weight_decay=0.1",
}
DILOCO = f"enable_diloco=true ici_diloco_parallelism=2 diloco_sync_period={PERIOD} diloco_outer_lr=0.7"
FORMS = {  # With the bytes that one number takes.
    "DiLoCo": ("", 4),
    "DiLoCo, int8": ("diloco_communication_dtype=int8", 1 + 4 / 64),
}
COLOURS = ("#1565c0", "#d45d00", "#2e7d32", "#6a1b9a", "#c62828")


def plot(curves: dict[str, dict[int, float]]) -> str:
    tokens, losses = zip(*(point for curve in curves.values() for point in curve.items()), strict=True)

    def x(count: float) -> float:
        return float(np.interp(count, (min(tokens), max(tokens)), (60, 590)))

    def y(loss: float) -> float:
        return float(np.interp(loss, (min(losses), max(losses)), (290, 20)))

    shapes = ['<rect width="640" height="340" fill="#fff"/><text x="290" y="332">tokens trained on</text>']
    shapes.append('<text transform="translate(14 200) rotate(-90)">held-out loss</text>')
    for loss in np.arange(np.ceil(min(losses) * 5) / 5, max(losses), 0.2):
        shapes.append(
            f'<path d="M60 {y(loss):.0f}H590" stroke="#ddd"/><text x="30" y="{y(loss) + 4:.0f}">{loss:.1f}</text>'
        )
    shapes += [f'<text x="{x(count) - 18:.0f}" y="312">{count / 1e6:.2f}M</text>' for count in sorted(set(tokens))]
    for line, ((name, curve), colour) in enumerate(zip(curves.items(), COLOURS, strict=False)):
        points = " ".join(f"{x(count):.0f},{y(loss):.1f}" for count, loss in curve.items())
        shapes.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes.append(f'<text x="480" y="{30 + 18 * line}" fill="{colour}">{name}</text>')
    style = 'viewBox="0 0 640 340" width="640" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {style}>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokens", type=Path)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    vocabulary = np.fromfile(options.tokens, np.uint16).max() + 1
    count = parameters(model_spec(initialize([None, *MODEL.split(), f"vocab_size={vocabulary}"])))
    curves, rates = {}, {}

    def add(name: str, settings: str, tried: tuple[float, ...], devices: int, bytes_a_step: float) -> None:
        runs = {
            rate: held_out_losses(options.tokens, f"dtype=float32 learning_rate={rate} {settings}", devices)
            for rate in tried
        }
        finals = {rate: run[max(run)] for rate, run in runs.items()}
        rates[name] = min(finals, key=finals.__getitem__)
        curves[name] = runs[rates[name]]
        sent = count * bytes_a_step * max(curves[name]) / (ROWS * LENGTH) / 2**20
        others = ", ".join(f"{loss:.3f} at {rate}" for rate, loss in finals.items() if rate != rates[name])
        print(f"| {name} | {rates[name]} | {finals[rates[name]]:.3f} | {sent:,.0f} | {others} |", flush=True)

    print(f"{count:,} parameters\n| | Learning rate | Held-out loss | MiB sent | Other rates |\n|---|--:|--:|--:|---|")
    for name, settings in OPTIMIZERS.items():
        add(name, settings, RATES, 1, 4)
    for name, (settings, size) in FORMS.items():
        add(name, f"{DILOCO} {settings}", (rates["AdamW"],), 2, size / PERIOD)
    if options.plot:
        options.plot.write_text(plot(curves))


if __name__ == "__main__":
    main()
