"""Draw the speeds that `unpadding.py` has measured."""

import matplotlib.pyplot as plt
from _contest import median

OURS, OTHERS, INK = "#1f6fb2", "#a9b1ba", "#24292f"


def draw(results, title, path):
    """A panel for each workload. The lines on the bars run from the slowest round to the fastest."""
    plt.rcParams.update({"font.size": 10, "svg.hashsalt": "looptrainer", "svg.fonttype": "none"})
    figure, panels = plt.subplots(1, len(results), figsize=(9.6, 3), sharex=True, sharey=True, squeeze=False)
    for panel, (workload, contenders) in zip(panels[0], results.items(), strict=True):
        baseline = median(contenders["Trainer"], "seconds")
        for name, runs in contenders.items():
            speeds, middle = [baseline / run["seconds"] for run in runs], baseline / median(runs, "seconds")
            panel.barh(name, middle, 0.65, color=OURS if "unpad" in name else OTHERS)
            panel.hlines(name, min(speeds), max(speeds), INK, linewidth=1)
            panel.annotate(f"{middle:.2f}", (max(speeds), name), (4, 0), textcoords="offset points", va="center")
        panel.set_title(workload, fontsize=10, loc="left")
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(axis="y", length=0)
    panels[0][0].invert_yaxis()
    panels[0][0].set_xlim(0, panels[0][0].get_xlim()[1] * 1.2)
    figure.suptitle(f"Speed over Trainer: {title}", x=0.01, ha="left", fontweight="bold", fontsize=11)
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None})
