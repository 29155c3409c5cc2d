"""The tables and the chart of speed.py. ``results`` holds some figures for each subject, loader and setting."""

from shapes import HUB_SHAPES, SPEED_SHAPES

PEERS = {
    "torchdata": "datasets + torchdata",
    "webdataset": "webdataset",
    "litdata": "LitData",
    "grain": "Grain",
    "zephon": "Zephon",
}


def short(rate):
    return f"{rate / 1e6:.3g}M" if rate >= 1e6 else f"{rate / 1e3:.3g}k"


def with_cost(figures):
    return f"{short(figures['rate'])} ({figures['µs']:.0f})"


def ratio(ours, theirs, name="rate"):
    return f"{ours[name] / theirs[name]:.2f}x"


def fastest(results, shape, loaders):
    """The name and figures of the fastest of these loaders, at its better setting."""
    found = [(key[1], figures) for key, figures in results.items() if key[0] == shape and key[1] in loaders]
    return max(found, key=lambda each: each[1]["rate"])


def measured(results, subjects):
    return [subject for subject in subjects if any(key[0] == subject for key in results)]


def print_table(titles, rows):
    if rows := list(rows):
        print()
        for cells in titles, ["---"] * len(titles), *rows:
            print(f"| {' | '.join(cells)} |")


def local_rows(results):
    for shape in measured(results, SPEED_SHAPES):
        alone, with_workers = results[shape, "shardmark", 0], results[shape, "shardmark", 2]
        (_, ours), (peer, theirs) = fastest(results, shape, ["shardmark"]), fastest(results, shape, PEERS)
        earlier, bare = results.get((shape, "earlier", 0)), results.get((shape, "bare", 0))
        rates = with_cost(alone), with_cost(with_workers), f"{with_cost(theirs)}, {PEERS[peer]}"
        yield (
            shape,
            *rates,
            ratio(ours, theirs),
            ratio(alone, earlier) if earlier else "",
            with_cost(bare) if bare else "",
        )


def hub_rows(results):
    for shape in measured(results, HUB_SHAPES):
        ours, theirs = results[shape, "shardmark", 0], results[shape, "torchdata", 0]
        firsts = f"{ours['first ms'] / 1000:.1f}, {theirs['first ms'] / 1000:.1f}"
        yield shape, with_cost(ours), with_cost(theirs), ratio(ours, theirs), firsts


def token_rows(results):
    for (tokenizer, loader, encoder), ours in results.items():
        if loader == "shardmark" and isinstance(encoder, str):
            theirs = results[tokenizer, "torchdata", encoder]
            yield tokenizer, encoder, short(ours["rate"]), short(theirs["rate"]), ratio(ours, theirs)


def resume_rows(results):
    for ranks in (1, 64) if measured(results, ["resume"]) else ():
        costs = (results["resume", loader, ranks] for loader in ("shardmark", "cached", "torchdata"))
        yield str(ranks), *(f"{each['MB']:.0f} MB, {each['seconds']:.1f} s" for each in costs)


def print_tables(results, commit):
    peer = PEERS["torchdata"]
    titles = ["Shape", "No workers", "2 workers", "The fastest peer", "Ratio", f"Against {commit}", "Decoding alone"]
    print_table(titles, local_rows(results))
    print_table(["Shape", "shardmark", peer, "Ratio", "Seconds to the first batch"], hub_rows(results))
    print_table(["Tokenizer", "Encoder", "shardmark", peer, "Ratio"], token_rows(results))
    print_table(["Ranks", "shardmark", "With the cache", peer], resume_rows(results))
    singles = [(key, *figures.items()) for key, figures in results.items() if len(figures) == 1]
    print_table(["Measure", "Loader", "Result"], [(*key[:2], f"{value:.3g} {unit}") for key, (unit, value) in singles])


def draw(results, path):
    import matplotlib.pyplot as plt

    ratios = {
        shape: fastest(results, shape, ["shardmark"])[1]["rate"] / fastest(results, shape, PEERS)[1]["rate"]
        for shape in measured(results, SPEED_SHAPES | HUB_SHAPES)
    }
    figure, axis = plt.subplots(figsize=(7, 5), layout="constrained")
    axis.bar_label(axis.barh(list(ratios), list(ratios.values()), color="#1f6feb"), fmt="%.1fx", padding=3)
    axis.axvline(1, color="#57606a", linewidth=1)
    axis.set(xticks=[1], xticklabels=["the fastest peer"], title="Shuffled rows a second on two cores")
    axis.invert_yaxis()
    axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
