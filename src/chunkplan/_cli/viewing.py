"""`chunkplan view` and `chunkplan demo`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from chunkplan._cli.arguments import (
    DEVICE,
    MEMORY,
    Axes,
    Forbidden,
    NoFuse,
    Ops,
    RecipeFile,
    Screenshot,
    SourceOrRecipe,
    Units,
    VoxelSize,
    option,
)
from chunkplan._cli.assemble import pipeline_from
from chunkplan._cli.report import note, print_table
from chunkplan._errors import DeviceError, InputError
from chunkplan._formats.overrides import parse_overrides
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.memory import budget_for
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._schedule.stats import Times

_REMEMBERED = "By default, what was last chosen in the widget."


def view(
    source: SourceOrRecipe,
    op: Ops = None,
    recipe: RecipeFile = None,
    screenshot: Screenshot = None,
    device: Annotated[str | None, option("NAME", f"{DEVICE} {_REMEMBERED}")] = None,
    memory: Annotated[str | None, option("SIZE", f"{MEMORY} {_REMEMBERED}")] = None,
    no_fuse: NoFuse = False,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    units: Units = None,
    forbidden_is_empty: Forbidden = False,
) -> None:
    """Open napari on a source, with the ops applied as you pan."""
    _check_screenshot(screenshot)
    overrides = parse_overrides(axes, voxel_size, units, forbidden_is_empty)
    with _engine(device, memory, fuse=not no_fuse) as engine:
        pipeline = pipeline_from(source, recipe, op or (), overrides, engine)
        from chunkplan._viewer.app import App

        window = App(pipeline)
        if screenshot is None:
            window.run()
            return
        window.settle()
        window.screenshot(screenshot)
        _print_stats(window.view.pipeline, screenshot)
        if window.view.question:
            print(window.view.question)
        window.close()


def demo(screenshot: Screenshot = None) -> None:
    """Open napari on a terabyte of synthetic nuclei. With --screenshot, it pans by itself first."""
    _check_screenshot(screenshot)
    from chunkplan._viewer.app import check_display

    check_display()
    from chunkplan._viewer.demo import open_demo, tour

    window = open_demo()
    if screenshot is None:
        window.run()
        return
    tour(window, screenshot)
    _print_stats(window.view.pipeline, screenshot)
    window.close()


def _engine(device: str | None, memory: str | None, *, fuse: bool) -> Engine:
    """What is not given is what the widget remembers."""
    from chunkplan._viewer.preferences import remembered

    usual = remembered()
    budget: str | int | None = memory
    if memory is None:
        try:
            budget = budget_for(usual.memory)
        except InputError as error:
            note(f"the remembered memory cannot be used: {error}")
    try:
        return Engine(usual.device if device is None else device, budget, fuse=fuse)
    except DeviceError as error:
        if device is not None:
            raise
        note(f"the remembered device, {usual.device}, cannot be used: {error}")
        return Engine("auto", budget, fuse=fuse)


def _check_screenshot(path: Path | None) -> None:
    if path is not None and path.suffix.lower() != ".png":
        raise InputError(f"a screenshot's name must end in .png, unlike {path}")
    if path is not None and not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")


def _print_stats(pipeline: Pipeline, screenshot: Path) -> None:
    from chunkplan._viewer.widgets.batches.figures import saving_text, total_saved

    by_stage = pipeline.stats()
    print_table(
        f"Wrote {screenshot}. Batch statistics on {pipeline.engine._resources.device.summary}:",
        ("stage", "calls", "blocks", "mean batch", "dropped", "unwanted", "failed", "size×calls"),
        (
            (
                name,
                f"{stats.calls:,}",
                f"{stats.blocks:,}",
                f"{stats.mean_batch:.1f}",
                *(f"{count:,}" for count in (stats.dropped, stats.unwanted_blocks, stats.failed)),
                " ".join(f"{size}×{calls}" for size, calls in stats.batch_sizes.items()),
            )
            for name, stats in by_stage.items()
        ),
    )
    print_table(
        "Seconds, summed over calls, and work beyond the chunks themselves:",
        ("stage", *Times._fields, "compile", "saved", "padding", "halo"),
        (
            (
                name,
                *(f"{seconds:,.2f}" for seconds in (*stats.times, stats.compile_seconds)),
                "unknown" if stats.saved_seconds is None else f"{stats.saved_seconds:,.2f}",
                f"{stats.padding_waste:.0%}",
                f"+{stats.halo_overhead:,.0%}",
            )
            for name, stats in by_stage.items()
        ),
    )
    if (total := total_saved(by_stage.values())) is not None:
        print(f"Batching {saving_text(total)} against one block a call, where the cost is known.")
