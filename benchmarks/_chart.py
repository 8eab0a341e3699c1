"""Draw the speeds that `unpadding.py` has measured."""

import matplotlib.pyplot as plt
from _contest import median

OURS, OTHERS, INK = "#1f6fb2", "#a9b1ba", "#24292f"


def draw(results, title, path):
    """For each workload, the speed of unpad and of the best alternative, over the same trainer's without either."""
    plt.rcParams.update({"font.size": 10, "svg.hashsalt": "looptrainer", "svg.fonttype": "none"})
    figure, panel = plt.subplots(figsize=(7.6, 1.2 + 0.42 * len(results)))
    for row, contenders in enumerate(results.values()):
        speeds = {
            name: median(contenders["plain"], "seconds") / median(runs, "seconds") for name, runs in contenders.items()
        }
        others = [speed for name, speed in speeds.items() if name not in ("plain", "unpad")]
        bars = [(speeds["unpad"], OURS, "unpad=True")]
        bars += [(max(others), OTHERS, "the faster of batch_rebalance and padding_free")] if others else []
        for number, (speed, colour, label) in enumerate(bars):
            place = row + 0.38 * (number - (len(bars) - 1) / 2)
            panel.barh(place, speed, 0.36, color=colour, label=None if row else label)
            panel.annotate(f"{speed:.1f}", (max(speed, 1), place), (4, 0), textcoords="offset points", va="center")
    panel.axvline(1, color=INK, linewidth=0.8)
    panel.set_yticks(range(len(results)), results)
    panel.invert_yaxis()
    panel.set_xlabel("Speed over the same trainer without it")
    panel.spines[["top", "right"]].set_visible(False)
    panel.tick_params(axis="y", length=0)
    panel.legend(frameon=False, loc="center right")
    panel.set_title(title, loc="left", fontweight="bold", fontsize=11)
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None}, facecolor="white")
