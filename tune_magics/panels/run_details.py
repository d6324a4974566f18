"""`runs show` and `runs disk`: all that is known of a run, and what runs take on disk."""

import shutil
from collections.abc import Sequence

from tune_magics import units
from tune_magics.panels.display import display_mode
from tune_magics.panels.markup import nearby, present
from tune_magics.panels.runs_panel import STATIC_ROWS, curve_of, runs_stylesheet
from tune_magics.panels.runs_plot import COLOURS, overlaid_plot
from tune_magics.panels.runs_table import aligned, described, results
from tune_magics.store import disk
from tune_magics.store.evaluations import evaluations_of, stored_metrics
from tune_magics.store.runs import home
from tune_magics.store.summaries import Summary

SHOWN_METRICS = 3


def show_details(runs: Sequence[Summary], notices: list[str]) -> None:
    for run in runs:
        folder, curve = run.folder, curve_of(run, COLOURS[0])
        failure = [str(folder.failure())] if run.status == "failed" else []
        present(
            "run",
            "runs",
            run=run,
            stats=[(name, cell.text) for name, cell in results(run).items()],
            plot=overlaid_plot([curve]) if curve["train"] and display_mode() != "text" else None,
            notices=[*notices, *failure, *folder.history.notices],
            facts=_facts(run),
            settings=list(described(run).items()),
            style=runs_stylesheet(),
        )
    if not runs:
        show_disk(runs, notices)


def _facts(run: Summary) -> list[tuple[str, str]]:
    folder = run.folder
    facts = [("Folder", f"{nearby(folder.path)} ({units.size(disk.size_of(folder.path))})")]
    if former := [f"{name}@{version}" if version else name for name, version in run.label.formerly]:
        facts.append(("Formerly", ", ".join(former)))
    if folder.has_weights:
        made = folder.provenance
        facts += [
            ("Base model", f"{made.base_model}, licence {made.license or 'not stated'}"),
            *(
                (
                    "Earlier stage",
                    f"{stage.run_id}: {units.count(stage.steps, 'step')} on {stage.data or 'unrecorded data'}",
                )
                for stage in made.parents
            ),
            (
                "Data",
                f"{units.count(made.rows, 'row')} of {made.data}, licence {made.data_license or 'not declared'}, "
                f"classification {made.classification or 'not declared'}",
            ),
            ("Weights", f"Of step {made.steps:,}" + (f", saved {made.created}" if made.created else "")),
            ("Versions", ", ".join(f"{package} {version}" for package, version in made.versions.items())),
        ]
    for export in folder.all_exports():
        if export.is_complete:
            job = export.job
            kinds = ", ".join([*job.quants, *["merged"] * job.merged, *["GGUF LoRA"] * job.lora])
            facts.append(
                ("Export", f"{kinds} of step {job.step:,}, in {export.bundle.relative_to(folder.path)}")
            )
    for path, scored in evaluations_of(folder.id):
        metrics = [f"{name} {value:.3f}" for name, value in stored_metrics(path).items() if "." not in name]
        of = f" of {scored.target}" if scored.gguf else ""
        facts.append(("Evaluation", f"{', '.join(metrics[:SHOWN_METRICS])}{of} on {scored.data}"))
    return facts


def show_disk(runs: Sequence[Summary], notices: list[str]) -> None:
    usage = sorted(((run, disk.usage(run.folder)) for run in runs), key=lambda pair: -pair[1]["Total"])
    rows = [[str(run.label), *map(units.size, sizes.values())] for run, sizes in usage]
    headings = ["Run", *(usage[0][1] if usage else ())]
    cleanable = disk.leftovers([run.folder for run in runs], exports=False, caches=True)
    stats = [
        ("Runs", units.size(sum(sizes["Total"] for _, sizes in usage))),
        ("Caches", units.size(disk.cache_bytes())),
        ("Can be cleaned", units.size(sum(map(disk.size_of, cleanable)))),
    ]
    if home().exists():
        stats.append(("Free on the disk", units.size(shutil.disk_usage(home()).free)))
    kept = rows if display_mode() == "text" else rows[:STATIC_ROWS]
    present(
        "runs_disk",
        "runs",
        home=str(home()),
        stats=stats,
        headings=headings,
        rows=kept,
        left_out=len(rows) - len(kept),
        lines=aligned([headings, *kept]) if kept else [],
        notices=notices,
        hint="%tune runs clean deletes caches and leftovers, and with --exports the exports. "
        "%tune runs remove RUN deletes a run.",
    )
