import { ReactWidget, refreshIcon } from "@jupyterlab/ui-components";
import * as React from "react";
import { tuneIcon } from "./icons";
import { type RunActions, RunCard } from "./run-card";
import type { RunsModel } from "./runs-model";
import type { Template } from "./server";

interface SidebarActions extends RunActions {
  startFrom(template: Template): void;
}

export class Sidebar extends ReactWidget {
  private templates: Template[] = [];

  constructor(
    private readonly model: RunsModel,
    private readonly actions: SidebarActions,
  ) {
    super();
    this.id = "tune-magics-runs";
    this.title.icon = tuneIcon;
    this.title.caption = "Fine-tuning runs";
    this.node.setAttribute("role", "region");
    this.node.setAttribute("aria-label", this.title.caption);
    this.addClass("tune-lab");
    this.addClass("tune-lab-sidebar");
    model.changed.connect(() => this.update(), this);
  }

  offer(templates: Template[]): void {
    this.templates = templates;
    this.update();
  }

  protected onAfterShow(): void {
    this.model.setWatched(true);
  }

  protected onAfterHide(): void {
    this.model.setWatched(false);
  }

  render() {
    const { list, error } = this.model;
    return (
      <>
        <header>
          <h2>Fine-tuning runs</h2>
          <button className="tune-lab-icon" title="Search for runs" aria-label="Search for runs" onClick={() => this.model.search()}>
            <refreshIcon.react tag="span" />
          </button>
        </header>
        {error && (
          <p className="tune-lab-problem" role="alert">
            {error} {list && "This list may be out of date."}
          </p>
        )}
        <div className="tune-lab-scroll">
          {list?.notices.map((notice) => (
            <p key={notice} className="tune-lab-note">
              {notice}
            </p>
          ))}
          {list?.runs.length === 0 && (
            <p className="tune-lab-note">
              No runs yet. Each <code>%tune train</code> appears here, where you can follow it and stop it.
            </p>
          )}
          <ul>{list?.runs.map((run) => <RunCard key={run.path} run={run} actions={this.actions} />)}</ul>
          {list !== null && list.older > 0 && (
            <p className="tune-lab-note">
              <button className="tune-lab-link" onClick={() => this.model.showOlder()}>
                Show older runs ({list.older})
              </button>
            </p>
          )}
          {this.templates.length > 0 && (
            <nav className="tune-lab-note" aria-label="Templates">
              <h2>Start from a template</h2>
              {this.templates.map((template) => (
                <button key={template.name} className="tune-lab-link" onClick={() => this.actions.startFrom(template)}>
                  {template.title}
                </button>
              ))}
            </nav>
          )}
        </div>
      </>
    );
  }
}
