import { ReactWidget } from "@jupyterlab/ui-components";
import * as React from "react";
import { tuneIcon } from "./icons";
import { percent, statusName } from "./run-card";
import type { RunsModel } from "./runs-model";

/** Shows what is training, and afterwards how it ended. */
export class StatusItem extends ReactWidget {
  private followed: string | undefined;

  constructor(
    private readonly model: RunsModel,
    private readonly showRuns: () => void,
  ) {
    super();
    this.addClass("jp-mod-highlighted");
    model.changed.connect(() => {
      this.followed = model.running[0]?.path ?? this.followed;
      this.update();
    }, this);
  }

  get text(): string {
    const { list, running, error } = this.model;
    const run = list?.runs.find(({ path }) => path === this.followed);
    if (!run || error) return "";
    if (running.length > 1) return `${running.length} runs training`;
    if (run.status !== "running" || run.stopping) return `${run.name}: ${statusName(run).toLowerCase()}`;
    if (run.progress === null) return `${run.name}: ${run.activity}`;
    return [`${run.name}: ${percent(run.progress)}%`, run.time].filter(Boolean).join(", ");
  }

  render() {
    return (
      <button className="tune-lab-status" title="Show fine-tuning runs" onClick={this.showRuns}>
        <tuneIcon.react tag="span" stylesheet="statusBar" />
        <span>{this.text}</span>
      </button>
    );
  }
}
